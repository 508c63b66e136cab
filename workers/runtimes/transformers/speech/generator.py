"""Shares a Whisper model among the recordings of a rolling batch."""

import base64
import io
import wave
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from msgspec.structs import replace

from batchline.core.config.runtime_options import TransformersOptions
from batchline.core.config.version_config import Example, VersionConfig
from batchline.core.data.transcription import AUDIO, transcribing_signature
from batchline.core.errors import InvalidInput
from workers.generation.generator import Generation, Generator, Step
from workers.generation.runtime import Rolling
from workers.runtimes.transformers.speech.network import Network
from workers.runtimes.transformers.speech.spectrogram import Spectrogram
from workers.runtimes.transformers.speech.transcript import Transcript
from workers.runtimes.transformers.speech.vocabulary import Vocabulary

_TIMEOUT_MS = 3_600_000


class Transcribing(Rolling):
    """A runtime that turns speech into text."""

    def __init__(self, module: Any, folder: Path, options: TransformersOptions) -> None:
        super().__init__(WhisperGenerator(module, folder, options))

    def complete(self, config: VersionConfig) -> VersionConfig:
        batching = replace(config.batching, timeout_ms=config.batching.timeout_ms or _TIMEOUT_MS)
        return super().complete(replace(config, batching=batching))

    def examples(self) -> tuple[Example, ...]:
        return tuple(Example({AUDIO.name: {"b64": _tone(pitch)}}) for pitch in (440, 660))


class WhisperGenerator(Generator):
    """Transcribes many recordings at once, whose windows take turns in the rows of one cache.

    A tick scans a little of one file, encodes one window at most, and adds a token to every window
    in the cache. So no call takes long, however long the recordings are.
    """

    def __init__(self, module: Any, folder: Path, options: TransformersOptions) -> None:
        config = module.config
        self._vocabulary = vocabulary = Vocabulary(folder, config)
        self.signature = transcribing_signature(
            [*vocabulary.languages], vocabulary.language or None
        )
        row_tokens = config.max_source_positions + config.max_target_positions
        self._rows = range(max(options.max_cache_tokens // row_tokens, 1))
        self._network = Network(module, len(self._rows))
        filters = transformers.WhisperFeatureExtractor(config.num_mel_bins).mel_filters
        self._spectrogram = partial(
            Spectrogram,
            max_seconds=options.max_audio_seconds,
            filters=torch.tensor(filters.T, dtype=torch.float32),
            width=2 * config.max_source_positions,
        )
        self._open: set[Transcript] = set()
        self._oldest_next = False

    def open(self, generation: Generation) -> None:
        recording = generation.recording
        assert recording
        spectrogram = self._spectrogram(recording.audio)
        transcript = Transcript(
            recording, generation.pieces, spectrogram, self._network, self._vocabulary
        )
        spectrogram.scan()
        generation.state = transcript
        self._open.add(transcript)

    def advance(self, steps: Sequence[Step]) -> None:
        generations = [generation for generation, _ in steps]
        if unscanned := [g for g in generations if not g.state.spectrogram.scanned]:
            chosen = self._choose(unscanned, lambda g: len(g.recording.audio))
            try:
                chosen.state.spectrogram.scan()
            except InvalidInput as error:
                chosen.error = error
        going = [g for g in generations if g.state.spectrogram.scanned and not g.ended]
        taken = {transcript.row for transcript in self._open}
        free = next((row for row in self._rows if row not in taken), None)
        if free is not None and (waiting := [g for g in going if g.state.row is None]):
            self._choose(waiting, lambda g: g.state.frames_left).state.begin_window(free)
            self._oldest_next = not self._oldest_next
        self._step(sorted((g.state for g in going if g.state.row is not None), key=lambda t: t.row))

    def close(self, generation: Generation) -> None:
        self._open.discard(generation.state)
        generation.state = None

    def _choose(self, waiting: list[Generation], size: Callable[[Any], int]) -> Generation:
        """Return the smallest and the oldest by turns, so that neither kind holds up the other."""
        return waiting[0] if self._oldest_next else min(waiting, key=size)

    def _step(self, transcripts: list[Any]) -> None:
        if not transcripts:
            return
        logits = self._network.step(
            [transcript.row for transcript in transcripts],
            [transcript.attempt.tokens[-1] for transcript in transcripts],
            [transcript.attempt.position for transcript in transcripts],
        )
        for transcript, own in zip(transcripts, logits, strict=True):
            transcript.extend(own)


def _tone(pitch: int) -> str:
    """Return a quarter of a second of one tone, as a WAV file in base64."""
    samples = 128 + 40 * np.sin(2 * np.pi * pitch * np.arange(2000) / 8000)
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 1, 8000, 0, "NONE", ""))
        writer.writeframes(samples.astype(np.uint8).tobytes())
    return base64.b64encode(file.getvalue()).decode()
