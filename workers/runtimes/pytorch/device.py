"""Moves PyTorch modules and tensors to and from a device, in the chosen precision."""

from typing import Any

import numpy as np
import torch

from batchline.core.config.runtime_options import TorchOptions
from batchline.core.data.tensors import DTYPES, Array
from batchline.core.errors import InvalidConfig

_PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Placement:
    """The device and the precision that one model runs in.

    With no `precision`, weights and inputs keep the datatypes that they have.
    """

    def __init__(self, device: str, options: TorchOptions) -> None:
        self.device = torch.device(device)
        self.dtype = _PRECISIONS[options.precision] if options.precision else None
        self._gpu = self.device.type == "cuda"
        if self._gpu and (self.device.index or 0) >= torch.cuda.device_count():
            raise InvalidConfig(
                f"PyTorch {torch.__version__} sees no {device}; install a CUDA build of it, "
                "or use a worker with --device cpu"
            )
        if options.threads:
            torch.set_num_threads(options.threads)

    def place(self, module: Any) -> Any:
        """Move a module to the device, in evaluation mode. Its weights keep their datatypes."""
        return module.to(self.device).eval()

    def convert(self, module: Any) -> Any:
        """Move a module to the device, and cast all its floats to the precision."""
        return module.to(device=self.device, dtype=self.dtype)

    def pin(self, array: Array) -> Array:
        """Copy an array to pinned memory, from where a copy to the GPU does not block.

        On a CPU, return the array as it is.
        """
        if not self._gpu:
            return array
        bits = _wrap(array).pin_memory().reshape(-1).view(torch.uint8).numpy()
        pinned: Array = bits.view(array.dtype).reshape(array.shape)
        return pinned

    def tensor(self, array: Array) -> Any:
        """Return the array as a tensor on the device, with floats in the chosen precision."""
        tensor = _wrap(array)
        if self._gpu:
            # Only memory that PyTorch pinned here is kept from reuse until the copy ends; an array
            # from `pin` is safe because its owner holds it until the outputs are back.
            tensor = tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.dtype) if self.dtype and tensor.is_floating_point() else tensor

    def array(self, tensor: Any) -> Array:
        """Return the tensor as an array. Half precision becomes FP32, which holds it exactly."""
        tensor = tensor.detach().cpu()
        if tensor.dtype in (torch.bfloat16, torch.float16):
            tensor = tensor.float()
        array: Array = tensor.numpy()
        return array


def _wrap(array: Array) -> Any:
    array = np.require(array, requirements=["C", "W"])
    if array.dtype == DTYPES["BF16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
