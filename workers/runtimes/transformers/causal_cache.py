"""Computes attention over a shared key-value cache, for many sequences packed into one row.

transformers lets a model's attention be replaced. Everything else in a causal model treats each
token by itself, so one forward pass can hold any mix of prompts' chunks and single tokens, with no
padding outside attention.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import transformers

from batchline.core.data.tensors import Array
from workers.generation.prefix_cache import CacheSlots

ATTENTION = "batchline_cached"


class Cache:
    """The keys and values of all sequences and prefixes, in tensors that grow with `slots`."""

    def __init__(self, slots: CacheSlots) -> None:
        self._slots = slots
        self._tensors: dict[Hashable, Any] = {}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors.values())

    @property
    def bytes_a_token(self) -> int:
        return sum(tensor[0].nbytes for tensor in self._tensors.values())

    def trim(self) -> None:
        """Free the memory if no slot is in use."""
        if not self._slots.size:
            self._tensors = {}

    def write(self, name: Hashable, slots: Any, states: Any) -> Any:
        """Store a row of `states` in each slot, and return all that is stored under `name`."""
        stored = self._tensors.get(name)
        if stored is None or len(stored) < self._slots.size:
            grown = states.new_empty((self._slots.size, *states.shape[1:]))
            if stored is not None:
                grown[: len(stored)] = stored
            stored = self._tensors[name] = grown
        return stored.index_copy_(0, slots, states)


@dataclass
class _AttentionGroup:
    """Neighbouring sequences with equally many new tokens, which attend in one call."""

    tokens: slice
    # By sequence: the positions of its new tokens, and the slots of all its tokens.
    positions: Any
    slots: Any
    masks: dict[tuple[int | None, int], Any] = field(default_factory=dict)

    def mask(self, window: int | None, repeats: int, dtype: Any) -> Any:
        if (window, repeats) not in self.masks:
            keys = torch.arange(self.slots.shape[1], device=self.slots.device)
            behind = self.positions.repeat(1, repeats)[:, None, :, None] - keys
            hidden = (behind < 0) | (behind >= (window or len(keys)))
            mask = torch.zeros(hidden.shape, dtype=dtype, device=keys.device)
            self.masks[window, repeats] = mask.masked_fill_(hidden, -torch.inf)
        return self.masks[window, repeats]


class PackedPass:
    """The attention of one forward pass over packed sequences.

    A span is a sequence's slots, and how many of the last ones are new. Spans of like size should
    be neighbours, since only neighbours attend in one call.
    """

    def __init__(self, cache: Cache, spans: Sequence[tuple[Array, int]], device: Any) -> None:
        def tensor(arrays: Sequence[Array]) -> Any:
            return torch.from_numpy(np.concatenate(arrays)).to(device)

        self.windows: set[int | None] = set()
        self.positions = tensor([np.arange(len(slots) - new, len(slots)) for slots, new in spans])
        self._new_slots = tensor([slots[-new:] for slots, new in spans])
        self._cache = cache
        self._calls = 0
        self._groups = []
        start = 0
        for sequences, new in _alike(spans):
            tokens = slice(start, start := start + len(sequences) * new)
            # Padding repeats a sequence's own slot: a mask does not hide another's NaN.
            longest = max(map(len, sequences))
            padded = tensor(
                [np.pad(slots, (0, longest - len(slots)), "edge") for slots in sequences]
            )
            positions = self.positions[tokens].view(-1, new)
            self._groups.append(_AttentionGroup(tokens, positions, padded.view(-1, longest)))

    def attend(self, query: Any, key: Any, value: Any, scale: Any, window: int | None) -> Any:
        """Compute one layer's attention: [1, heads, tokens, width] to [1, tokens, heads, width]."""
        self._calls += 1
        self.windows.add(window)
        stored = [
            self._cache.write((self._calls, kind), self._new_slots, states[0].transpose(0, 1))
            for kind, states in enumerate((key, value))
        ]
        heads, shared = query.shape[1], key.shape[1]
        outputs = []
        for group in self._groups:
            count, new = group.positions.shape
            keys, values = (
                each.index_select(0, group.slots.view(-1)).unflatten(0, (count, -1)).transpose(1, 2)
                for each in stored
            )
            # Heads that share their keys become further queries of one head.
            queries = query[0, :, group.tokens].unflatten(1, (count, new)).transpose(0, 1)
            attended = torch.nn.functional.scaled_dot_product_attention(
                queries.reshape(count, shared, -1, query.shape[-1]),
                keys,
                values,
                group.mask(window, heads // shared, query.dtype),
                scale=scale,
            )
            outputs.append(attended.reshape(count, heads, new, -1).transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs)[None]


def _alike(spans: Sequence[tuple[Array, int]]) -> list[tuple[list[Array], int]]:
    """Group neighbouring spans so that padding at most about doubles a sequence's length."""
    groups: list[tuple[list[Array], int]] = []
    for slots, new in spans:
        if groups and groups[-1][1] == new and len(slots) <= 2 * len(groups[-1][0][0]) + 32:
            groups[-1][0].append(slots)
        else:
            groups.append(([slots], new))
    return groups


def _attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> tuple[Any, None]:
    for name in ("softcap", "s_aux", "position_bias"):
        if options.get(name) is not None:
            raise NotImplementedError(f"its attention uses {name}")
    scale, window = options.get("scaling"), options.get("sliding_window")
    return options["packing"].attend(query, key, value, scale, window), None


transformers.AttentionInterface.register(ATTENTION, _attention)
