"""The base of the built-in translators, through which registration completes their options."""

from batchline.core.interfaces.translator import Translator
from batchline.translators.scores import Classes


class BuiltInTranslator(Translator):
    """A translator whose open options are decided, or demanded, when its version is registered."""

    # Set by `load`, if it turns an output into scores. Registration decides its `activation`.
    classes: Classes | None = None

    def check_declared(self) -> None:
        """Raise InvalidConfig if neither the config nor a file states what changes the answers.

        It is called after `load`, at registration only, so a stored version is asked nothing new.
        """
