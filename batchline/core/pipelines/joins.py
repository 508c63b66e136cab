"""When a join lets an item pass, and how the tensors that met there become blocks."""

from collections.abc import Hashable, Iterable, Mapping

import msgspec

from batchline.core.data.items import Block, join_alike
from batchline.core.data.parameters import Parameters
from batchline.core.data.tensors import Tensors
from batchline.core.pipelines.wiring import JoinSource, WiredJoin


class Meeting(msgspec.Struct, gc=False):
    """One item at one gate. `passes` is None until that is known, and then never changes."""

    # Each source that has arrived, with the block and the row that hold the item's tensors.
    arrived: list[tuple[JoinSource, Block, int]] = []
    # How many sources are known never to arrive.
    missing: int = 0
    passes: bool | None = None

    def decide(self, gate: WiredJoin, window_closed: bool = False) -> None:
        all_heard = len(self.arrived) + self.missing == len(gate.feeds)
        if gate.kind == "inner":
            if self.missing or all_heard or window_closed:
                self.passes = len(self.arrived) == len(gate.feeds)
        elif all_heard or window_closed or (gate.kind == "any" and self.arrived):
            self.passes = bool(self.arrived)


def gather(
    meetings: Iterable[tuple[int, Meeting]], parameters: Mapping[int, Parameters]
) -> list[Block]:
    """Each item's own tensors under their new names, in as few blocks as their shapes allow."""
    groups: dict[Hashable, tuple[list[int], list[Meeting]]] = {}
    for index, meeting in meetings:
        origin = id(parameters[index]), *[(id(f), id(block)) for f, block, _ in meeting.arrived]
        indexes, members = groups.setdefault(origin, ([], []))
        indexes.append(index)
        members.append(meeting)
    blocks = []
    for indexes, members in groups.values():
        tensors: Tensors = {}
        for place, (feed, block, _) in enumerate(members[0].arrived):
            rows = None if block.indexes == indexes else [m.arrived[place][2] for m in members]
            for old, new in feed.names.items():
                if (array := block.tensors.get(old)) is not None:
                    tensors[new] = array if rows is None else array[rows]
        blocks.append(Block(indexes, tensors, parameters[indexes[0]]))
    return blocks if len(blocks) == 1 else join_alike(blocks)
