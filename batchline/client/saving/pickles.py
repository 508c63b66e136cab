"""Pickles a model with the code that only this machine has, and finds what it is made of."""

import dis
import os
import re
import sys
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle

from batchline.client.saving.packages import Packages
from batchline.client.saving.saved_model import cause_of
from batchline.core.errors import InvalidConfig

_CLASS_ID = re.compile(r"[0-9a-f]{32}")


class Contents(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a model, and records its `parts`, the `modules` that they need, and its `own_code`.

    Functions and classes of local modules are saved whole, as those of a notebook are.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream)
        self.parts: list[Any] = []
        self.modules: set[str] = set()
        self.own_code: list[str] = []
        self.registered: list[ModuleType] = []
        self._packages = Packages()

    def reducer_override(self, part: Any) -> Any:
        self.parts.append(part)
        if isinstance(part, ModuleType):
            self._note_module(part.__name__)
        elif isinstance(part, FunctionType | type):
            if self._note_module(part.__module__ or "__main__"):
                self.own_code.append(part.__qualname__)
        elif isinstance(part, CodeType):
            self._note_imports(part)
            # A notebook names each cell's file after its process.
            reduce = self.dispatch_table[CodeType]
            name = re.sub(r"^\d+\.py$|^<ipython-.*", "<notebook>", Path(part.co_filename).name)
            return reduce(part.replace(co_filename=name))
        elif isinstance(module := getattr(part, "__module__", None), str):
            self._note_module(module)
        reduced = super().reducer_override(part)
        if isinstance(part, type) and reduced is not NotImplemented:
            # cloudpickle gives a class a random id, which would change the file's digest.
            arguments = [None if _is_class_id(each) else each for each in reduced[1]]
            return (reduced[0], tuple(arguments), *reduced[2:])
        return reduced

    def _note_module(self, name: str) -> bool:
        """Record a module, and return whether it is local."""
        if not self._packages.is_local(name):
            self.modules.add(name)
            return False
        if name in sys.modules and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            self.registered.append(sys.modules[name])
        return True

    def _note_imports(self, code: CodeType) -> None:
        """Record the modules that a function imports only when it is called."""
        for name in (i.argval for i in dis.get_instructions(code) if i.opname == "IMPORT_NAME"):
            if not name or self._packages.is_local(name):
                raise InvalidConfig(
                    f"{code.co_name} imports {name or 'its own package'} when it is called, and "
                    "the server cannot install that; import it outside the function"
                )
            self.modules.add(name)


def pickle_model(model: Any, file: Path = Path(os.devnull)) -> Contents:
    """Pickle a model, by default to nowhere, and return what it holds."""
    with file.open("wb") as stream:
        contents = Contents(stream)
        try:
            contents.dump(model)
        except InvalidConfig:
            raise
        except Exception as error:
            problem = f"the {type(model).__name__} cannot be saved: {cause_of(error)}"
            raise InvalidConfig(problem) from error
        finally:
            for module in contents.registered:
                cloudpickle.unregister_pickle_by_value(module)
    return contents


def _is_class_id(argument: Any) -> bool:
    return isinstance(argument, str) and bool(_CLASS_ID.fullmatch(argument))
