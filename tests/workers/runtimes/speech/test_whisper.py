"""Real Whisper checkpoints against transformers' own pipeline."""

import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from batchline.core.config.runtime_options import TransformersOptions
from batchline.core.config.version_config import VersionConfig
from batchline.core.data.transcription import Recording
from batchline.core.errors import InvalidInput
from tests.support.speech import RATE, SENTENCES, speech_of, spoken, tone, wav
from workers.generation.generator import Generation, Sampling
from workers.generation.scheduler import Scheduler

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng"),
]

TINY = "openai/whisper-tiny"
GERMAN = "Guten Morgen, wie geht es Ihnen heute? Ich habe eine Frage."


@cache
def folder_of(repo):
    return Path(snapshot_download(repo, allow_patterns=["*.json", "*.txt", "*.safetensors"]))


@cache
def load(repo=TINY, **options):
    from workers.runtimes.transformers.runtime import RUNTIME

    runtime = RUNTIME(TransformersOptions(threads=1, **options), "config.json", VersionConfig())
    runtime.load(folder_of(repo), "cpu")
    return runtime.generating.generator


@cache
def pipeline(repo=TINY):
    import transformers

    return transformers.pipeline("automatic-speech-recognition", str(folder_of(repo)))


def recording(samples, **parameters):
    file = samples if isinstance(samples, bytes) else wav(samples)
    return Generation("", Sampling(0), recording=Recording(file, **parameters))


def transcribe(generator, *generations):
    """Run them in one rolling batch, and return them in the order in which they end."""
    scheduler, ended = Scheduler(generator, 64, lambda error: error), []
    for generation in generations:
        scheduler.add(generation)
    while len(ended) < len(generations):
        scheduler.tick()
        ended += [each for each in generations if each.ended and each not in ended]
    return ended


def outputs_of(generation):
    assert generation.error is None
    return {name: array.tolist() for name, array in generation.outputs().items()}


def assert_as_pipeline(generation, samples, repo=TINY, **settings):
    settings |= {"num_beams": 1, "max_new_tokens": 200}
    expected = pipeline(repo)(samples, return_timestamps=True, generate_kwargs=settings)
    got = outputs_of(generation)
    assert got["text"] == expected["text"].strip()
    assert got["segment_texts"] == [chunk["text"].strip() for chunk in expected["chunks"]]
    times = np.minimum([chunk["timestamp"] for chunk in expected["chunks"]], got["duration"])
    np.testing.assert_allclose(np.transpose([got["segment_starts"], got["segment_ends"]]), times)


def test_each_recording_of_a_batch_gets_what_the_pipeline_gives_it_alone():
    sounds = [speech_of(SENTENCES[:8]), spoken(GERMAN, "de"), *map(spoken, SENTENCES[1:3])]
    prompt = "Notes on Ada's meeting."
    long, german, prompted, forced = generations = [
        recording(sounds[0]),
        recording(sounds[1]),
        recording(sounds[2], prompt=prompt),
        recording(sounds[3], language="es"),
    ]
    damaged = recording(wav(sounds[1])[:9000])
    # Five recordings take turns in three rows.
    ended = transcribe(load(max_cache_tokens=6000), *generations, damaged)

    assert isinstance(damaged.error, InvalidInput)
    assert ended[-1] is long
    assert [outputs_of(each)["language"] for each in generations] == ["en", "de", "en", "es"]
    assert outputs_of(german)["text"] == GERMAN
    assert outputs_of(long)["segment_ends"][-1] > 35
    assert_as_pipeline(long, sounds[0])
    assert_as_pipeline(german, sounds[1])
    prompt_ids = pipeline().tokenizer.get_prompt_ids(prompt, return_tensors="pt")
    assert_as_pipeline(prompted, sounds[2], prompt_ids=prompt_ids)
    assert_as_pipeline(forced, sounds[3], language="es")

    # Another worker goes on from the pieces that were streamed.
    resumed = recording(sounds[0])
    resumed.pieces = long.pieces[:1]
    transcribe(load(max_cache_tokens=6000), resumed)
    assert outputs_of(resumed) == outputs_of(long)


def test_a_short_recording_does_not_wait_for_the_long_ones_that_fill_the_cache():
    generator, long = load(max_cache_tokens=2), wav(speech_of(SENTENCES[:7]))
    scheduler = Scheduler(generator, 64, lambda error: error)
    earlier = [recording(long, language="en") for _ in range(3)]
    for generation in earlier:
        scheduler.add(generation)
    for _ in range(8):
        scheduler.tick()
    scheduler.add(short := recording(spoken(SENTENCES[2])))
    while not short.ended:
        scheduler.tick()
    scheduler.clear()
    assert "brother" in outputs_of(short)["text"]
    assert sum(len(generation.pieces) for generation in earlier) <= 2


def test_an_english_only_checkpoint_gives_what_the_pipeline_gives():
    generator = load(repo := "openai/whisper-tiny.en", max_cache_tokens=2)
    (heard,) = transcribe(generator, recording(sound := spoken(SENTENCES[1]), language="en"))
    assert_as_pipeline(heard, sound, repo)
    language = generator.signature.parameters[0]
    assert (language.default, language.choices) == ("en", ("en",))


def test_silence_hiss_and_hum_have_no_words_and_faint_or_noisy_speech_keeps_its_own():
    hiss = np.random.default_rng(0).normal(0, 0.01, 35 * RATE)
    quiet = [np.zeros(0), np.zeros(40 * RATE), hiss, tone(3, pitch=50) / 9 + hiss[: 3 * RATE]]
    generations = [recording(samples) for samples in quiet]
    speech = spoken(GERMAN, "de")
    late = recording(hiss + np.pad(speech, (30 * RATE, 5 * RATE - len(speech))) * 0.9)
    faint = recording(spoken(SENTENCES[1]) / 2000)
    transcribe(load(max_cache_tokens=6000), *generations, late, faint)
    assert "about the meeting" in outputs_of(faint)["text"]
    for generation, samples in zip(generations, quiet, strict=True):
        got = outputs_of(generation)
        assert (got["text"], got["language"], got["segment_starts"]) == ("", "", [])
        assert got["duration"] == len(samples) / RATE
    got = outputs_of(late)
    assert (got["language"], got["segment_starts"][0]) == ("de", 30)
    assert "Morgen" in got["text"]


def test_a_temperature_samples_and_a_text_that_repeats_itself_is_tried_again():
    again = recording(speech_of(["Please call me tomorrow morning."] * 6), details=True)
    warm = [recording(spoken(SENTENCES[0]), language="en", temperature=1.0) for _ in range(3)]
    transcribe(load(max_cache_tokens=6000), again, *warm)
    assert len({outputs_of(each)["text"] for each in warm}) > 1
    # No retry is any better here, so the first text stays.
    segments = json.loads(outputs_of(again)["details"])["segments"]
    assert outputs_of(again)["text"].count("tomorrow morning") == 6
    assert (segments[0]["temperature"], segments[0]["compression_ratio"] > 2.4) == (0, True)


def test_a_long_recording_or_a_prompt_with_special_tokens_fails_before_the_model_runs():
    long, odd = recording(tone(70)), recording(tone(1), prompt="<|translate|>")
    transcribe(load(max_cache_tokens=2, max_audio_seconds=65), long, odd)
    assert "longer than 65 s" in str(long.error)
    assert odd.error.path == "parameters.prompt"
    assert long.pieces == odd.pieces == []


@pytest.mark.parametrize("length", [400, 479_999, 480_000, 480_100, 480_170, 960_000, 1_000_003])
def test_windows_are_those_of_the_librarys_feature_extractor(length):
    import torch
    import transformers

    from workers.runtimes.transformers.speech.spectrogram import Spectrogram

    # It gets louder, and the loudest part sets the floor of all the others.
    noise = np.random.default_rng(0).integers(-(2**14), 2**14, length)
    samples = (noise * np.linspace(0, 1, length) ** 2 * (np.arange(length) % 9000 < 3000)).round()
    samples = samples.astype(np.float32) / 2**15
    extractor = transformers.WhisperFeatureExtractor()
    whole = {"truncation": False, "padding": "longest"} if length > 30 * RATE else {}
    expected = extractor(samples, sampling_rate=RATE, **whole)["input_features"][0]
    ours = Spectrogram(wav(samples), 99, torch.tensor(extractor.mel_filters.T).float(), 3000)
    while not ours.scanned:
        ours.scan()
    assert ours.seconds == length / RATE
    for seek in sorted({0, 1, ours.frames // 2}):
        part = expected[:, seek : seek + 3000]
        padded = np.pad(part, ((0, 0), (0, 3000 - part.shape[1])))
        np.testing.assert_allclose(ours.window(seek), padded, atol=1e-4)
