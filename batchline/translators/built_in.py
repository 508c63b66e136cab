"""Defines the base class of the built-in translators."""

from batchline.core.interfaces.translator import Translator
from batchline.translators.scores import Classes


class BuiltInTranslator(Translator):
    """A translator whose unset options are decided, or asked for, at registration."""

    # Set by `load`, if it turns an output into scores. Registration decides its `activation`.
    classes: Classes | None = None

    def check_declared(self) -> None:
        """Raise InvalidConfig if neither the config nor a file states what changes the answers.

        It is called after `load`, at registration only, so a stored version is asked nothing new.
        """
