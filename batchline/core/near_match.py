"""Decides whether an unknown name was probably meant as a known one."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

_MAX_LENGTH = 256
_WORD = re.compile(r"[^\W\d_]+|\d+")
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_LEAST_SIMILARITY = 0.85


def near_match(name: str, known: Iterable[str]) -> str | None:
    """Return the name among `known` that `name` is nearest to, or None if it is near to none.

    Two names are near if they differ only in letter case and punctuation (`topK`, `top_k`), by a
    slip in typing (`discont`), or by one word at either end (`discount_pct`). Names that hold
    different numbers, as `lag_1` and `lag_2` do, are not.
    """
    if len(name) > _MAX_LENGTH:
        return None
    words = _words(name)
    score, nearest = max(
        ((_nearness(words, _words(each)), each) for each in known), default=(0, "")
    )
    return nearest if score else None


def _words(name: str) -> list[str]:
    return _WORD.findall(_CAMEL_HUMP.sub(" ", name).casefold())


def _nearness(ours: list[str], theirs: list[str]) -> int:
    if not ours or not theirs or [*filter(str.isdecimal, ours)] != [*filter(str.isdecimal, theirs)]:
        return 0
    if "".join(ours) == "".join(theirs):
        return 3
    if _is_slip("".join(ours), "".join(theirs)):
        return 2
    shorter, longer = sorted((ours, theirs), key=len)
    return int(shorter in (longer[1:], longer[:-1]))


def _is_slip(ours: str, theirs: str) -> bool:
    if len(ours) == len(theirs) >= 4:
        wrong = [at for at in range(len(ours)) if ours[at] != theirs[at]]
        # One letter makes another word of a short one, as date does of rate.
        if len(wrong) == 1:
            return len(ours) >= 6
        return len(wrong) == 2 and wrong[1] - wrong[0] == 1 and sorted(ours) == sorted(theirs)
    # So does a letter before it, as wage does of age.
    if ours[0] != theirs[0] and min(len(ours), len(theirs)) < 6:
        return False
    matcher = SequenceMatcher(None, ours, theirs)
    return abs(len(ours) - len(theirs)) <= 2 and matcher.ratio() >= _LEAST_SIMILARITY
