"""Recordings a second for 8 callers of Whisper, against transformers' pipeline one at a time.

Needs the transformers extra and espeak-ng. Both sides decode greedily, with segment times, in FP32;
left to itself the pipeline would search five beams. batchline's figure includes HTTP, Redis and
decoding the WAV file. The pipeline is called in this process, on samples.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import click

from benchmarks import BenchmarkFailed, stacks
from benchmarks.markdown import number, table
from benchmarks.report import Report, Target, benchmark, progress
from tests.support.speech import SENTENCES, spoken, wav
from tests.support.stack import Stack

CALLERS = 8
# To detect a language, the pipeline runs the encoder a second time.
_LANGUAGES: dict[str, dict[str, str]] = {"detected": {}, "given": {"language": "en"}}


def _served(stack: Stack, settings: dict[str, str], file: bytes) -> str:
    form = {"model": "model", **settings}
    response = stack.http.post("/v1/audio/transcriptions", data=form, files={"file": file})
    if response.is_error:
        raise BenchmarkFailed(f"a transcription failed: {response.text}")
    return str(response.json()["text"])


def _piped(pipeline: Any, settings: dict[str, str], samples: Any) -> str:
    found = pipeline(samples, return_timestamps=True, generate_kwargs={"num_beams": 1, **settings})
    return str(found["text"].strip())


def _measure(call: Callable[[Any], str], sounds: Sequence[Any], callers: int) -> tuple[float, Any]:
    """Return recordings a second, after one to warm up, and the texts."""
    call(sounds[0])
    with ThreadPoolExecutor(callers) as pool:
        started = time.monotonic()
        texts = list(pool.map(call, sounds) if callers > 1 else map(call, sounds))
    return len(sounds) / (time.monotonic() - started), texts


@benchmark("speech")
@click.option("--model", default="openai/whisper-tiny")
@click.option("--repeats", type=click.IntRange(1), default=3, help="Of batchline's recordings.")
def command(model: str, repeats: int) -> Report:
    """Compare Whisper through batchline with transformers' pipeline."""
    import transformers

    sounds = [spoken(sentence) for sentence in SENTENCES]
    files = [wav(sound) for sound in sounds] * repeats
    with stacks.scratch() as folder, stacks.up(folder) as stack:
        stack.register("model", f"hf:{model}")
        served = {
            name: _measure(partial(_served, stack, settings), files, CALLERS)
            for name, settings in _LANGUAGES.items()
        }
    make: Any = transformers.pipeline
    pipeline = make("automatic-speech-recognition", model, dtype="float32", device="cpu")
    rows, targets = [], []
    for name, (ours, texts) in served.items():
        theirs, expected = _measure(partial(_piped, pipeline, _LANGUAGES[name]), sounds, 1)
        progress(f"language {name}: batchline {ours:.2f}, the pipeline {theirs:.2f} a second")
        if texts != expected * repeats:
            raise BenchmarkFailed("batchline's texts differ from the pipeline's")
        rows.append((f"batchline, {CALLERS} callers, language {name}", number(ours)))
        rows.append((f"the pipeline, one at a time, language {name}", number(theirs)))
        what = f"batchline ÷ the pipeline, language {name}"
        targets.append(Target(what, ours / theirs, "at least", 1.3))
    return Report([table((f"{model}, a sentence each", "recordings/s"), rows)], targets)


if __name__ == "__main__":
    command()
