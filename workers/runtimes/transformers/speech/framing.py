"""Finds the parts that a recording has lost, where FFmpeg would pass over them with no error."""

import re
import zlib
from collections.abc import Iterator

from batchline.core.errors import InvalidInput

# A WAV file that was written to a pipe states at least this size.
_UNKNOWN_WAV_SIZE = 0x7FFF_0000
# Four hours of speech have 720,000 packets.
_MAX_PARTS = 2**21
_MAX_BLOCK_BYTES = 2**20

_OGG_PAGE, _OGG_HEADER_BYTES, _OGG_LAST_PAGE = b"OggS", 27, 4
_BITS_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))

_EBML, _SEGMENT, _CLUSTER = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
# The ids of those, and of all that a Matroska segment or a cluster may hold.
_ELEMENT = re.compile(
    rb"\x1a\x45\xdf\xa3|\x18\x53\x80\x67|\x1f\x43\xb6\x75|\x11\x4d\x9b\x74|\x15\x49\xa9\x66"
    rb"|\x16\x54\xae\x6b|\x1c\x53\xbb\x6b|\x19\x41\xa4\x69|\x10\x43\xa7\x70|\x12\x54\xc3\x67"
    rb"|\x58\x54|[\xa0\xa3\xa7\xab\xaf\xbf\xe7\xec]"
)

# The first frame of most MP3 files counts the others.
_MP3_COUNT = re.compile(rb"\xff.{12,39}?(?:(?:Xing|Info)\0\0\0[\1\3\5\7\t\v\r\17]|VBRI.{10})", re.S)


def check_framing(file: bytes) -> None:
    """Raise InvalidInput if a WAV, Ogg or Matroska file is cut off, or has a damaged part."""
    if file.startswith(b"RIFF"):
        stated = int.from_bytes(file[4:8], "little")
        # Some writers are a few bytes out.
        if len(file) + 1024 < stated < _UNKNOWN_WAV_SIZE:
            raise _cut_off(file, stated + 8)
    elif file.startswith(_OGG_PAGE):
        _check_pages(file)
    elif file.startswith(_EBML):
        _check_elements(file)


def stated_mp3_frames(file: bytes) -> int:
    """Return how many frames an MP3 file says that it has, or 0 if it does not say."""
    at = 0
    if file.startswith(b"ID3"):
        at = 10 + sum(byte << 7 * (3 - place) for place, byte in enumerate(file[6:10]))
    count = _MP3_COUNT.match(file, at)
    return int.from_bytes(file[count.end() : count.end() + 4], "big") if count else 0


def _check_pages(file: bytes) -> None:
    """Check each Ogg page. A recorder that is still running has written no last one."""
    at, ended = 0, False
    for _ in _parts():
        if not file.startswith(_OGG_PAGE, at):
            break
        table = at + _OGG_HEADER_BYTES
        body = table + sum(file[table - 1 : table])
        end = body + sum(file[table:body])
        if end > len(file):
            raise _cut_off(file, end)
        # Ogg's checksum is zlib's with the bits in the other order, and none inverted.
        page = (file[at : at + 22] + bytes(4) + file[at + 26 : end]).translate(_BITS_REVERSED)
        checksum = (zlib.crc32(page, 0xFFFF_FFFF) ^ 0xFFFF_FFFF).to_bytes(4, "big")
        if checksum.translate(_BITS_REVERSED) != file[at + 22 : at + 26]:
            raise _damaged(at)
        at, ended = end, bool(file[at + 5] & _OGG_LAST_PAGE)
    # Some taggers write after the last page.
    if at < len(file) and (not ended or _OGG_PAGE in file[at:]):
        raise _damaged(at)


def _check_elements(file: bytes) -> None:
    """Check that each Matroska element starts where the last one ends.

    A browser states no size for its recording, and may hand it over in the middle of a block.
    """
    at, stated = 0, 0
    for _ in _parts():
        if not (element := _ELEMENT.match(file, at, len(file) - 1)):
            break
        width = 9 - file[element.end()].bit_length()
        at, unknown = element.end() + width, 2 ** (7 * width) - 1
        size = int.from_bytes(file[element.end() : at], "big") & unknown
        if element[0] == _SEGMENT and size != unknown and (stated := at + size) > len(file):
            raise _cut_off(file, stated)
        if element[0] not in (_SEGMENT, _CLUSTER):
            if at + size > (stated if at <= stated else len(file) + _MAX_BLOCK_BYTES):
                raise _damaged(at)
            at += size
    if at < (stated or len(file) - len(_CLUSTER)):
        raise _damaged(at)


def _parts() -> Iterator[int]:
    yield from range(_MAX_PARTS)
    raise InvalidInput(f"the file has over {_MAX_PARTS} pages or blocks", "audio")


def _cut_off(file: bytes, stated: int) -> InvalidInput:
    problem = f"the file is cut off: it has {len(file)} bytes, of at least {stated}"
    return InvalidInput(problem, "audio")


def _damaged(at: int) -> InvalidInput:
    return InvalidInput(f"the file is damaged near byte {at}", "audio")
