"""Computes Whisper's log-mel spectrogram one window at a time, so that memory stays bounded."""

import math
from typing import Any

import numpy as np
import torch

from workers.runtimes.transformers.speech.audio import RATE, Samples

# The samples between two frames, and in one.
_HOP, _SPAN = 160, 400
# A window whose loudest sample is below this, which is -80 dB, holds no speech.
_SILENT = 1e-4
# Nor does one that is as steady as a hum or a hiss, to which the model would make up words. That is
# one in which, in each band of pitch, no block of frames has twice the power of the usual one.
_BANDS, _BLOCK, _FEWEST_BLOCKS = 8, 20, 5


class Spectrogram:
    """A recording's frames, a hundred to the second, as transformers' feature extractor gives them.

    Each value depends on the loudest of the whole recording. So call `scan` until `scanned` is set,
    and only then `window`, which decodes the file a second time.
    """

    def __init__(self, file: bytes, max_seconds: float, filters: Any, width: int) -> None:
        self._file, self._max_seconds = file, max_seconds
        self._filters, self.width = filters, width
        self._samples = Samples(file, max_seconds)
        self._peak, self._scanned_to = -math.inf, 0
        self.scanned = False
        # These are known once it is scanned.
        self.frames, self.seconds = 0, 0.0

    def scan(self) -> None:
        """Read one more window of the file. Raise InvalidInput if it cannot be used."""
        self._peak = max(self._peak, float(self._log_mel(self._scanned_to)[0].max()))
        self._scanned_to += self.width
        length = self._samples.length
        # A window is read with over a frame to spare, so this holds only at the file's end.
        if length // _HOP <= self._scanned_to:
            self.scanned, self.frames, self.seconds = True, length // _HOP, length / RATE
            self._samples = Samples(self._file, self._max_seconds)

    def window(self, seek: int) -> Any | None:
        """Return the model's input from frame `seek` on, or None if it clearly holds no speech.

        `seek` must not be less than in the last call.
        """
        log_mel, silent = self._log_mel(seek)
        if silent or _is_steady(log_mel[:, : self.frames - seek]):
            return None
        scaled = (log_mel.clamp(min=self._peak - 8) + 4) / 4
        return torch.nn.functional.pad(scaled, (0, self.width - scaled.shape[1]))

    def _log_mel(self, seek: int) -> tuple[Any, bool]:
        """Return the window's frames before they are scaled, and whether it is silent."""
        reach, least = _SPAN // 2, self.width * _HOP
        start = max(seek * _HOP - reach, 0)
        samples = self._samples.read(start, (seek + self.width) * _HOP + reach)
        silent = bool(np.abs(samples).max(initial=0) < _SILENT)
        # A short recording is filled up with silence, and any is mirrored at its ends.
        samples = np.pad(samples, (0, max(least - start - len(samples), 0)))
        samples = np.pad(samples, (start - seek * _HOP + reach, reach), "reflect")
        count = min(max(self._samples.length, least) // _HOP - seek, self.width)
        spectrum = torch.stft(
            torch.from_numpy(samples),
            _SPAN,
            _HOP,
            window=torch.hann_window(_SPAN),
            center=False,
            return_complex=True,
        )
        power = spectrum[:, :count].abs() ** 2
        return (self._filters @ power).clamp(min=1e-10).log10(), silent


def _is_steady(log_mel: Any) -> bool:
    if log_mel.shape[1] < _BLOCK * _FEWEST_BLOCKS:
        return False
    power = 10 ** log_mel.clamp(min=float(log_mel.max()) - 6)
    blocks = torch.nn.functional.avg_pool2d(power[None], (len(power) // _BANDS, _BLOCK))[0]
    return bool((blocks.amax(1) < 2 * blocks.median(1).values).all())
