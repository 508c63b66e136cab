"""Enforces a reply's grammar token by token, through llguidance."""

import re
import threading
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np

from batchline.core.data.tensors import Array
from batchline.core.errors import InvalidInput, ModelError
from workers.generation.structured.grammar import Grammar

MAX_COMPILE_SECONDS = 1.0
# A compilation cannot be stopped, so one that is too slow keeps its thread until it ends.
_THREADS = threading.BoundedSemaphore(4)


class GrammarCompiler:
    """Compiles grammars for one model, whose tokenizer is given as the text of tokenizer.json.

    A model whose tokenizer llguidance cannot read still loads, and `compile` then says why not.
    """

    def __init__(self, tokenizer: str = "", end_tokens: Collection[int] = ()) -> None:
        self._tokenizer: Any = None
        self._problem = "it has no end token" if tokenizer else "it has no tokenizer.json"
        if not (tokenizer and end_tokens):
            return
        try:
            # An environment that an earlier release locked does not have it.
            import llguidance

            self._tokenizer = llguidance.LLTokenizer(tokenizer, eos_token=sorted(end_tokens))
        except (ImportError, ValueError) as error:
            self._problem = f"llguidance cannot read its tokenizer ({str(error)[:100]})"

    def compile(self, grammar: Grammar, place: str) -> "Matcher":
        """Return a matcher at the grammar's start. Raise InvalidInput, by default for `place`."""
        if not self._tokenizer:
            raise InvalidInput(f"this model cannot enforce it: {self._problem}", place)
        if not _THREADS.acquire(blocking=False):
            raise ModelError("the worker is still compiling schemas that were too costly; retry")
        made: list[Any] = []
        thread = threading.Thread(target=self._build, args=(grammar.text, made), daemon=True)
        thread.start()
        thread.join(MAX_COMPILE_SECONDS)
        if not made:
            raise InvalidInput(f"it takes over {MAX_COMPILE_SECONDS:g} s to compile", place)
        matcher = Matcher(made[0], place)
        matcher.check(grammar.places)
        return matcher

    def _build(self, text: str, made: list[Any]) -> None:
        import llguidance

        try:
            # Where only one text can follow, llguidance forces its usual tokens. Those would be a
            # control token if the text spelled one, and no string may hold that.
            if any(map(self._tokenizer.is_special_token, self._tokenizer.tokenize_str(text))):
                text += '\n%llguidance {"no_forcing": true}'
            # Its default limits bound the work for each mask.
            limits = llguidance.LLParserLimits(verbose_errors=False)
            made.append(llguidance.LLMatcher(self._tokenizer, text, log_level=0, limits=limits))
        finally:
            _THREADS.release()


class Matcher:
    """A position in one grammar."""

    def __init__(self, matcher: Any, place: str) -> None:
        self._matcher = matcher
        self._place = place

    @property
    def complete(self) -> bool:
        """Whether nothing more may follow."""
        return bool(self._matcher.is_stopped())

    def allowed(self) -> Array:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        self.check()
        return mask

    def takes(self, token: int) -> bool:
        return bool(self._matcher.validate_tokens([token]))

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.check()

    def check(self, places: Collection[str] = ()) -> None:
        """Raise InvalidInput if llguidance has given up. `places` name the grammar's lines."""
        if not self._matcher.is_error():
            return
        # After the cause come the grammar's line, or advice that a caller cannot follow.
        cause = re.split(r"\n +\d+ \||<non-verbose/>|Enable 'coerce", self._matcher.get_error())[0]
        cause = cause.replace("NoExtensionBias", "no text can go on from here and fit it")
        problem, place = " ".join(cause.split()), self._place
        if found := re.match(r"at (\d+)\(\d+\): (failed to compile JSON schema: )?", problem):
            problem = problem[found.end() :]
            with suppress(IndexError):
                place = list(places)[int(found[1]) - 1]
        raise InvalidInput(f"it cannot be enforced: {problem[:300]}", place)
