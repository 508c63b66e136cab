"""Defines the base class of the built-in translators."""

from collections.abc import Mapping
from typing import Any

from batchline.core.interfaces.translator import Item, Translator
from batchline.translators.scores import Classes


class BuiltInTranslator(Translator):
    """A translator whose unset options are decided, or asked for, at registration."""

    # Set by `load`, if it turns an output into scores. Registration decides its `activation`.
    classes: Classes | None = None

    def check_declared(self) -> None:
        """Raise InvalidConfig if neither the config nor a file states what changes the answers.

        It is called after `load`, at registration only, so a stored version is asked nothing new.
        """

    def answer(self, item: Item) -> Mapping[str, Any]:
        """Return the answer to an item's question, which needs no call of the model.

        `batchline.core.data.text_extras` lists the questions.
        """
        raise NotImplementedError
