"""Runs the sampler on the device that holds a PyTorch model's logits."""

from collections.abc import Sequence
from typing import Any

import torch

from batchline.core.data.tensors import Array
from workers.generation.sampling import ArrayLibrary, Rows, Sampler
from workers.generation.tokens import Decoding


class TorchLibrary(ArrayLibrary):
    """PyTorch's tensors on one device."""

    module = torch

    def __init__(self, device: Any) -> None:
        self._device = device

    def put(self, array: Array) -> Rows:
        return torch.from_numpy(array).to(self._device)

    def empty(self, rows: int, width: int) -> Rows:
        return torch.empty((rows, width), dtype=torch.float32, device=self._device)

    def largest(self, rows: Rows, count: int) -> tuple[Rows, Rows]:
        values, indexes = rows.topk(count, dim=1)
        return values, indexes


class DeviceSampler(Sampler):
    """A sampler for tensors of any precision. On a CPU it uses NumPy, which is faster there."""

    def __init__(self, device: Any) -> None:
        self._on_cpu = device.type == "cpu"
        super().__init__(None if self._on_cpu else TorchLibrary(device))

    def extend(self, decodings: Sequence[Decoding], logits: Any) -> None:
        with torch.inference_mode():
            super().extend(decodings, self.rows(logits))

    def rows(self, logits: Any) -> Rows:
        """Return a tensor of logits as the sampler's own arrays."""
        return logits.float().numpy() if self._on_cpu else logits.float()
