"""Per-item pre- and postprocessing, found by name and imported on first use."""

from pathlib import Path

from batchline.core.config import Choice
from batchline.core.errors import InvalidConfig
from batchline.core.options import Options, parse_options
from batchline.core.translator import Translator


def check_translator(choice: Choice) -> None:
    """Refuse an unknown name or bad options, without running a user's code."""
    if choice.name != "raw":
        raise InvalidConfig(f"unknown translator {choice.name!r}; expected raw", "translator")
    parse_options(choice.options, Options, "translator.options")


def translator_is_code(choice: Choice) -> bool:
    """Whether this translator is shipped with the version, and so needs trust."""
    return False


def make_translator(choice: Choice, path: Path) -> Translator | None:
    """The translator of the version in the folder `path`, not yet loaded. None for `raw`."""
    check_translator(choice)
    return None
