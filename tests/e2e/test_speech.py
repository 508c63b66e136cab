"""Whisper from the hub, with no config, through the unmodified `openai` client and a job."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import batchline
from tests.support.generation import openai_client
from tests.support.models import write_files
from tests.support.speech import FORMATS, RATE, SENTENCES, encoded, speech_of, spoken, wav

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng"),
]

SENTENCE = SENTENCES[1]
# The comma before these words comes and goes.
WORDS = "I have a question about the meeting."


@pytest.fixture(scope="module")
def transcribe(stack):
    stack.register("ears", "hf:openai/whisper-tiny")
    stack.cli("model", "edit", "ears", "--add-name", "whisper-1")
    create = openai_client(stack).audio.transcriptions.create
    return lambda file, **fields: create(model="whisper-1", file=("talk", file), **fields)


@pytest.mark.small
def test_callers_get_each_format_and_a_damaged_file_fails_alone(transcribe):
    sound = spoken(SENTENCE)
    forms = ("json", "text", "srt", "vtt", "verbose_json", "json")
    with ThreadPoolExecutor(7) as pool:
        damaged = pool.submit(transcribe, wav(sound)[:9000])
        plain, text, srt, vtt, verbose, browser = pool.map(
            lambda kind, form: transcribe(encoded(sound, kind, 48_000), response_format=form),
            FORMATS,
            forms,
        )
    with pytest.raises(openai.BadRequestError, match="cut off") as raised:
        damaged.result()
    assert raised.value.param == "file"
    assert plain.text.replace(",", "") == SENTENCE.replace(",", "")
    assert plain.usage.seconds == -(-len(sound) // RATE)
    assert text.endswith(f"{WORDS}\n")
    assert all(WORDS in each for each in (srt, vtt, verbose.text, browser.text))
    assert srt.startswith("1\n00:00:00,000 --> 00:00:0")
    assert vtt.startswith("WEBVTT\n\n00:00:00.000 --> 00:00:0")
    assert (verbose.language, verbose.segments[0].id) == ("english", 0)
    assert verbose.duration == pytest.approx(len(sound) / RATE, abs=0.1)
    openai.types.audio.TranscriptionVerbose.model_validate(verbose.to_dict())


def test_a_long_recording_of_25_mb_streams_a_window_at_a_time(transcribe):
    file = wav(speech_of(SENTENCES[1:9]).repeat(3), 3 * RATE, channels=8)
    assert len(file) > 25 * 2**20
    *deltas, done = transcribe(file, stream=True, language="en")
    assert len(deltas) > 1
    assert "".join(event.delta for event in deltas) == done.text
    assert done.text.startswith("Please call me")
    assert "The first train" in done.text
    with pytest.raises(openai.BadRequestError, match="the file is empty"):
        transcribe(b"", stream=True)


def test_the_client_takes_a_file_and_a_job_a_file_or_a_folder(stack, transcribe, tmp_path):
    files = {"a/call.flac": encoded(spoken(SENTENCE), "flac"), "b.wav": b"RIFF", "b.txt": b""}
    folder = write_files(tmp_path / "calls", files)
    with batchline.Client(stack.url, stack.key) as client:
        (result,) = client.predict("ears", folder / "a/call.flac")
    assert (text := result["text"]).endswith(WORDS)
    assert result["language"] == "en"

    ran = stack.cli("predict", "ears", folder, "--parameters", '{"subtitles": "srt"}', check=False)
    call, damaged = map(json.loads, ran.stdout.splitlines())
    assert (ran.returncode, call["id"], call["outputs"]["text"]) == (3, "a/call.flac", text)
    assert call["outputs"]["subtitles"].startswith("1\n00:00:00,000 --> ")
    assert (damaged["id"], damaged["error"]["code"]) == ("b.wav", "invalid_input")
    alone = stack.cli("predict", "ears", folder / "a/call.flac", "--format", "csv")
    assert text in alone.stdout
