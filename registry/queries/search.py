"""Searches the rows of a list, with the same result on SQLite and on PostgreSQL."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from django.db.models import Model, Q, QuerySet
from django.utils.text import smart_split, unescape_string_literal

from batchline.core.errors import BadRequest, NotFound
from batchline.core.names import parse_ref

Row = TypeVar("Row", bound=Model)

MAX_WORDS = 20
MAX_CHARACTERS = 1000


class RefFields(NamedTuple):
    """The fields of a list's rows that a reference such as `wine@2` or `wine@live` is held to."""

    model: str
    numbers: Sequence[str] = ()
    aliases: Sequence[str] = ()


def search(
    rows: QuerySet[Row], query: str, fields: Sequence[str], refs: RefFields | None = None
) -> QuerySet[Row]:
    """Keep the rows that match each word or quoted phrase of the query, in any letter case.

    A word matches a part of one of the `fields`, or a reference. The field "tags" is searched as
    `name=value` texts.
    """
    words = [_unquoted(word) for word in smart_split(query[:MAX_CHARACTERS])]
    if len(query) > MAX_CHARACTERS or len(words) > MAX_WORDS:
        raise BadRequest(f"search for at most {MAX_WORDS} words and {MAX_CHARACTERS} characters")
    everything = rows.model._default_manager.order_by()
    tags = dict(everything.values_list("pk", "tags")) if words and "tags" in fields else {}
    for word in words:
        pattern = _pattern(word)
        # In Python, since SQLite holds JSON with its letters escaped.
        found = Q(pk__in=[pk for pk, own in tags.items() if _has_tag(own, pattern)])
        for field in fields:
            if field != "tags":
                found |= Q((f"{field}__regex", pattern))
        if refs and "@" in word:
            found |= Q(pk__in=everything.filter(_referring(word, refs)).values("pk"))
        rows = rows.filter(found)
    return rows


def _unquoted(word: str) -> str:
    quoted = len(word) > 1 and word[0] == word[-1] and word[0] in "\"'"
    return unescape_string_literal(word) if quoted else word


def _pattern(word: str) -> str:
    """Return a regular expression for the word in any case, with its accents composed or not.

    SQLite's `LIKE` folds only ASCII, and what PostgreSQL folds depends on its locale.
    """

    def spellings(letter: str) -> str:
        cases = (letter, letter.lower(), letter.upper())
        forms = {unicodedata.normalize(form, case) for form in ("NFC", "NFD") for case in cases}
        return f"(?:{'|'.join(map(re.escape, sorted(forms)))})"

    return "".join(map(spellings, unicodedata.normalize("NFC", word)))


def _has_tag(tags: Mapping[str, str], pattern: str) -> bool:
    return any(re.search(pattern, f"{name}={value}") for name, value in tags.items())


def _referring(word: str, refs: RefFields) -> Q:
    matches = Q(pk__in=[])
    with suppress(NotFound):
        model, target = parse_ref(word.lower())
        for field in refs.numbers if isinstance(target, int) else refs.aliases:
            matches |= Q((refs.model, model), (field, target))
    return matches
