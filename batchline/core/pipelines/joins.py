"""Decides when a join lets an item pass, and collects the joined tensors into blocks."""

from collections.abc import Hashable, Iterable, Mapping

import msgspec

from batchline.core.data.items import Block, join_alike
from batchline.core.data.parameters import Parameters
from batchline.core.data.tensors import Tensors
from batchline.core.pipelines.wiring import JoinSource, WiredJoin


class JoinState(msgspec.Struct, gc=False):
    """The state of one item at one join. `passes` is None until decided, and then never changes."""

    # Each source that has arrived, with the block and the row that hold the item's tensors.
    arrived: list[tuple[JoinSource, Block, int]] = []
    # How many sources are known never to arrive.
    missing: int = 0
    passes: bool | None = None

    def decide(self, join: WiredJoin, window_closed: bool = False) -> None:
        """Set `passes`, if what has arrived or is missing now decides it."""
        all_known = len(self.arrived) + self.missing == len(join.feeds)
        if join.kind == "inner":
            if self.missing or all_known or window_closed:
                self.passes = len(self.arrived) == len(join.feeds)
        elif all_known or window_closed or (join.kind == "any" and self.arrived):
            self.passes = bool(self.arrived)


def gather(
    states: Iterable[tuple[int, JoinState]], parameters: Mapping[int, Parameters]
) -> list[Block]:
    """Return each item's joined tensors under their new names, in as few blocks as possible."""
    groups: dict[Hashable, tuple[list[int], list[JoinState]]] = {}
    for index, state in states:
        origin = id(parameters[index]), *[(id(f), id(block)) for f, block, _ in state.arrived]
        indexes, group = groups.setdefault(origin, ([], []))
        indexes.append(index)
        group.append(state)
    blocks = []
    for indexes, group in groups.values():
        tensors: Tensors = {}
        for place, (feed, block, _) in enumerate(group[0].arrived):
            rows = None if block.indexes == indexes else [m.arrived[place][2] for m in group]
            for old, new in feed.names.items():
                if (array := block.tensors.get(old)) is not None:
                    tensors[new] = array if rows is None else array[rows]
        blocks.append(Block(indexes, tensors, parameters[indexes[0]]))
    return blocks if len(blocks) == 1 else join_alike(blocks)
