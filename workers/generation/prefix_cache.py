"""Decides which slot of the KV cache holds each token, and keeps prefixes for later sequences.

It knows no tensors. Tokens are shared in whole blocks, and only among the sequences of one owner.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np

from batchline.core.data.tensors import Array

BLOCK_TOKENS = 16
_FIRST_SLOTS = 1024


@dataclass(eq=False)
class _PrefixBlock:
    """Slots that hold some tokens of a prefix. They are never written again."""

    # The block before it or, for the first, its owner; and its tokens.
    key: Hashable
    slots: Array
    users: int = 0


@dataclass
class _Sequence:
    owner: str
    tokens: list[int]
    slots: Array = field(default_factory=lambda: np.empty(0, np.int64))
    # Its first slots are those of these blocks, and the rest are its own.
    blocks: list[_PrefixBlock] = field(default_factory=list)

    @property
    def shared(self) -> int:
        return len(self.blocks) * BLOCK_TOKENS

    def next_key(self, length: int) -> Hashable | None:
        """Return the key of its next block, if that lies within its first `length` tokens."""
        end = self.shared + BLOCK_TOKENS
        if not self.owner or end > length:
            return None
        return self.blocks[-1] if self.blocks else self.owner, tuple(self.tokens[self.shared : end])


class CacheSlots:
    """The slots of one KV cache, of which there are `size`: none at first, and up to `max_slots`.

    A block that no sequence uses stays until its slots are needed, the least recently used first.
    So it never takes room from a sequence. `can_spare` says whether the device has memory for so
    many more slots, when they would only save blocks from that.
    """

    def __init__(self, max_slots: int, can_spare: Callable[[int], bool]) -> None:
        self.size = 0
        self._max_slots = max_slots
        self._can_spare = can_spare
        self._free: list[int] = []
        self._sequences: dict[Hashable, _Sequence] = {}
        self._blocks: dict[Hashable, _PrefixBlock] = {}
        self._unused: OrderedDict[_PrefixBlock, None] = OrderedDict()

    def open(self, sequence: Hashable, tokens: list[int], owner: str = "") -> None:
        """Add a sequence, whose list of tokens may grow. With no owner, it shares nothing."""
        self._sequences[sequence] = _Sequence(owner, tokens)

    def reuse(self, sequence: Hashable) -> int:
        """Give a sequence the blocks that begin it, and return how many tokens they hold.

        Its last token is left out, since the model must read that to give logits.
        """
        state = self._sequences[sequence]
        while block := self._blocks.get(state.next_key(len(state.tokens) - 1)):
            self._use(state, block)
        return state.shared

    def awaited(self, sequence: Hashable) -> Hashable | None:
        """Return what names the next block that the sequence could reuse, if another read it."""
        state = self._sequences[sequence]
        return state.next_key(len(state.tokens) - 1)

    def take(self, sequence: Hashable, length: int) -> Array:
        """Return the slots of a sequence's first `length` tokens, allocating any that it lacks."""
        state = self._sequences[sequence]
        if (missing := length - len(state.slots)) > 0:
            self._make_room(missing)
            state.slots = np.append(state.slots, self._free[: -missing - 1 : -1])
            del self._free[-missing:]
        return state.slots[:length]

    def share(self, sequence: Hashable, length: int) -> None:
        """Let others reuse a sequence's first `length` tokens, which the model has read."""
        state = self._sequences[sequence]
        while key := state.next_key(length):
            if key not in self._blocks:
                own = state.slots[state.shared : state.shared + BLOCK_TOKENS]
                self._blocks[key] = _PrefixBlock(key, own.copy())
            self._use(state, self._blocks[key])

    def close(self, sequence: Hashable) -> None:
        """Free a sequence's own slots. `size` returns to 0 once nothing is held."""
        state = self._sequences.pop(sequence)
        self._free += state.slots[state.shared :][::-1].tolist()
        # A prefix is evicted from its end, since a block is of no use without those before it.
        for block in reversed(state.blocks):
            block.users -= 1
            if not block.users:
                self._unused[block] = None
        if not self._sequences and (not self._blocks or self.size > self._max_slots):
            self.size, self._free, self._blocks, self._unused = 0, [], {}, OrderedDict()

    def _use(self, state: _Sequence, block: _PrefixBlock) -> None:
        """Make this a sequence's next block, and free the slots that it replaces."""
        before, own, after = np.split(state.slots, [state.shared, state.shared + BLOCK_TOKENS])
        if not np.array_equal(own, block.slots):
            self._free += own.tolist()
            state.slots = np.concatenate([before, block.slots, after])
        state.blocks.append(block)
        block.users += 1
        self._unused.pop(block, None)

    def _make_room(self, count: int) -> None:
        """Free this many slots: by growing, then by evicting, and then by passing `max_slots`.

        The last happens only when a `predict` runs between the ticks of a full batch.
        """
        while (missing := count - len(self._free)) > 0:
            more = min(max(2 * self.size, _FIRST_SLOTS), self._max_slots) - self.size
            if self._unused and not (more > 0 and self._can_spare(more)):
                block, _ = self._unused.popitem(last=False)
                del self._blocks[block.key]
                self._free += block.slots.tolist()
            else:
                size = self.size + (more if more > 0 else missing)
                self._free[:0] = reversed(range(self.size, size))
                self.size = size
