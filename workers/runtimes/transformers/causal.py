"""Runs a Hugging Face causal model with continuous batching: one forward pass a tick.

transformers' own continuous batching has one seed for all requests and no penalty for each, and
runs a loop of its own, between whose steps no other version would get a turn.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from batchline.core.config.runtime_options import TransformersOptions
from batchline.core.data.generation import generating_signature
from workers.generation.generator import Generation
from workers.generation.sampling import Rows
from workers.generation.token_generator import TokenGenerator
from workers.runtimes.transformers.causal_cache import ATTENTION, Cache, PackedPass
from workers.runtimes.transformers.decoding import RULES
from workers.runtimes.transformers.sampling import DeviceSampler
from workers.runtimes.transformers.text import ChatTokenizer


class CannotRoll(Exception):
    """An error that says why a model cannot run a rolling batch. The model is left as it was."""


class CausalGenerator(TokenGenerator):
    """A causal model whose attention is replaced, so that all sequences share one forward pass.

    Creating one raises CannotRoll if the model does not allow that, or its logits would change.
    """

    def __init__(self, module: Any, text: ChatTokenizer, options: TransformersOptions) -> None:
        self.vocabulary = text
        self.signature = generating_signature(text.chats)
        self.max_cache_tokens = options.max_cache_tokens
        self.prefill_tokens = options.prefill_tokens
        self.context = min(text.context, options.max_cache_tokens)
        self.caches_prefixes = options.prefix_cache
        self.cache = Cache(self.slots)
        self.sampler = DeviceSampler(module.device)
        self._module = module
        self._usual = module.config._attn_implementation
        self._windows: set[int | None] = set()
        self._take_over_attention()

    def forward(self, chunks: Sequence[tuple[Hashable, int, list[int]]]) -> Rows:
        order = sorted(range(len(chunks)), key=lambda at: (len(chunks[at][2]), chunks[at][1]))
        packed = [chunks[at] for at in order]
        ends = np.empty(len(chunks), np.int64)
        ends[order] = np.cumsum([len(tokens) for *_, tokens in packed]) - 1
        device = self._module.device
        with torch.inference_mode():
            spans = [(self.slots.take(who, at + len(new)), len(new)) for who, at, new in packed]
            packing = PackedPass(self.cache, spans, device)
            output = self._module(
                input_ids=torch.tensor([[t for *_, new in packed for t in new]], device=device),
                position_ids=packing.positions[None],
                use_cache=False,
                logits_to_keep=torch.from_numpy(ends).to(device),
                packing=packing,
            )
        self._windows = packing.windows
        return output.logits[0]

    def can_spare(self, slots: int) -> bool:
        # A GPU that is too small for the whole cache must still have room for a forward pass.
        device = self._module.device
        needed = 2 * slots * self.cache.bytes_a_token
        return bool(device.type != "cuda" or needed < torch.cuda.mem_get_info(device)[0])

    def close(self, generation: Generation) -> None:
        super().close(generation)
        self.cache.trim()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Let the module run as transformers made it, for the length of the block."""
        self._module.set_attn_implementation(self._usual)
        try:
            yield
        finally:
            self._module.set_attn_implementation(ATTENTION)

    def _take_over_attention(self) -> None:
        module, config = self._module, self._module.config.get_text_config()
        for rule in RULES:
            if getattr(module.generation_config, rule, None) is not None:
                raise CannotRoll(f"its generation config sets {rule}")
        for kind in getattr(config, "layer_types", None) or ():
            if kind not in ("full_attention", "sliding_attention"):
                raise CannotRoll(f"it has {kind} layers")
        try:
            self._compare()
        except Exception as error:
            module.set_attn_implementation(self._usual)
            raise CannotRoll(str(error)[:200]) from error
        # Past these lengths the model would work otherwise, in ways that packing does not follow.
        window = getattr(config, "sliding_window", None)
        if window and window not in self._windows:
            self.context = min(self.context, window)
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            self.context = min(self.context, rope["original_max_position_embeddings"])

    def _compare(self) -> None:
        """Check that two sequences, packed and in chunks, get the logits that each gets alone."""
        module, size = self._module, self._module.get_input_embeddings().num_embeddings
        first, second = np.random.default_rng(0).integers(0, size, (2, 7)).tolist()
        with torch.inference_mode():
            plain = module(torch.tensor([first, second], device=module.device), use_cache=False)
        expected = plain.logits[:, -1].float().cpu().numpy()
        module.set_attn_implementation(ATTENTION)
        if module.config._attn_implementation != ATTENTION:
            raise CannotRoll("its attention cannot be replaced")
        self.slots.open("first", first)
        self.slots.open("second", second)
        self.forward([("first", 0, first[:6]), ("second", 0, second[:3])])
        got = (
            self.forward([("first", 6, first[6:]), ("second", 3, second[3:])]).float().cpu().numpy()
        )
        self.cache_bytes = self.cache.bytes_a_token * self.max_cache_tokens
        self.slots.close("first")
        self.slots.close("second")
        self.cache.trim()
        tolerance = 1e-3 if module.dtype == torch.float32 else 5e-2
        if not np.abs(got - expected).max() <= tolerance * np.abs(expected).max():
            raise CannotRoll("its logits change when sequences are packed")
