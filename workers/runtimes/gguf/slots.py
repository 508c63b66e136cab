"""Chooses the server's slot for each prompt, so that a prefix is reused only by its own key."""

import asyncio
from dataclasses import dataclass
from os.path import commonprefix

# A prompt that shares less with a slot's goes elsewhere, and leaves that slot's prefix cached.
_USEFUL_SHARE, _USEFUL_CHARACTERS = 0.1, 256


@dataclass(eq=False)
class ServerSlot:
    """One of the server's sequences, with the prompt that its cache is known to hold.

    `owner` is "" while nobody may reuse the cache.
    """

    number: int
    owner: str = ""
    text: str = ""


class ServerSlots:
    """Lends each slot to one call at a time. Only one event loop may take and return them."""

    def __init__(self, count: int) -> None:
        self.count = count
        # The least recently used comes first.
        self._free = [ServerSlot(number) for number in range(count)]
        self._available = asyncio.Semaphore(count)

    @property
    def busy(self) -> bool:
        return len(self._free) < self.count

    async def take(self, owner: str, text: str) -> ServerSlot:
        """Return the owner's slot that holds most of this text, or else the least useful one."""
        await self._available.acquire()

        def worth(slot: ServerSlot) -> tuple[int, bool]:
            if not owner or slot.owner != owner:
                return 0, not slot.owner
            shared = len(commonprefix([slot.text, text]))  # noqa: RUF071 (these are no paths)
            useful = shared >= min(_USEFUL_SHARE * len(text), _USEFUL_CHARACTERS)
            # A short prompt is no loss, and its slot holds the start of the chat template.
            return shared + 1 if useful or len(slot.text) < _USEFUL_CHARACTERS else 0, False

        slot = max(self._free, key=worth)
        self._free.remove(slot)
        return slot

    def give_back(self, slot: ServerSlot) -> None:
        self._free.append(slot)
        self._available.release()
