"""Chooses the names that a source's files get in a version."""

from batchline.codecs.files.source_files import Files

MAX_DEPTH = 40


def below(files: Files, prefix: str) -> Files:
    """Return the files whose names start with `prefix`, with the prefix removed."""
    return {name[len(prefix) :]: file for name, file in files.items() if name.startswith(prefix)}


def unwrap(files: Files, chosen: object) -> Files:
    """Remove the folders that wrap all of the files, and name a lone Python file model.py.

    Unwrapping stops once `chosen`, the file that the config names, is among the names.
    """
    while str(chosen) not in files:
        inner = below(files, next(iter(files)).partition("/")[0] + "/")
        if len(inner) < len(files):
            break
        files = inner
    if len(files) == 1 and next(iter(files)).endswith(".py"):
        return {"model.py": next(iter(files.values()))}
    return files
