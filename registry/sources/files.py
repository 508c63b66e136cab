"""The names that a source's files get in a version."""

from batchline.codecs.files.source_files import Files

MAX_DEPTH = 40


def below(files: Files, prefix: str) -> Files:
    """The files whose names start with `prefix`, without it."""
    return {name[len(prefix) :]: file for name, file in files.items() if name.startswith(prefix)}


def unwrap(files: Files, chosen: object) -> Files:
    """The same files without the folders that wrap them all. A lone Python file is model.py.

    It stops where `chosen`, the config's choice of file, is one of the names.
    """
    while str(chosen) not in files:
        inner = below(files, next(iter(files)).partition("/")[0] + "/")
        if len(inner) < len(files):
            break
        files = inner
    if len(files) == 1 and next(iter(files)).endswith(".py"):
        return {"model.py": next(iter(files.values()))}
    return files
