"""`save` and `load`."""

import os
from pathlib import Path
from types import ModuleType

from funcgrad.core.errors import ArgumentError, FileError
from funcgrad.core.types import Tree
from funcgrad.storage import conversions, json_format, leaves, safetensors_format
from funcgrad.storage.replacing import replacing

_FORMATS = {".safetensors": safetensors_format, ".json": json_format}


def _format_of(path: str | os.PathLike[str], caller: str) -> ModuleType:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"{caller}: the path comes first, but the first argument is a {type(path).__name__}.")
    if (suffix := Path(path).suffix.lower()) not in _FORMATS:
        rule = f"{caller}: the name {path} must end in {' or '.join(_FORMATS)}, which chooses the format."
        raise FileError(f"{rule} {conversions.advice(Path(path))}" if caller == "load" and suffix else rule)
    return _FORMATS[suffix]


def save(path: str | os.PathLike[str], tree: Tree) -> None:
    """Write a tree of arrays, scalars, strings and `Generator`s to a `.safetensors` or `.json` file.

    The file is replaced in one step, so a save that fails, is killed or loses power leaves the previous one whole.
    """
    file_format, contents, target = _format_of(path, "save"), leaves.to_contents(tree), Path(path).resolve()
    try:
        with replacing(target) as draft:
            file_format.write(draft, contents)
    except OSError as error:
        cause = f"{error.strerror or error}. Nothing was changed in saving"
        raise (OSError(error.errno, cause, os.fspath(path)) if error.errno else OSError(f"{cause}: {path}")) from None


def load(path: str | os.PathLike[str], like: Tree = None) -> Tree:
    """Read a file that `save` wrote, any safetensors file, or an index of shards. No code from it is ever run.

    Args:
        path: a name that ends in `.safetensors` or `.json`.
        like: a tree with the saved one's structure, shapes and dtypes, such as a fresh model. Without it, the result
            is a flat dict from dotted path to array.
    """
    file_format = _format_of(path, "load")
    Path(path).open("rb").close()  # Python's errors name the file and the cause, where safetensors' do not
    try:
        contents = file_format.read(Path(path))
        found = leaves.to_leaves(contents)
    except RecursionError:
        raise FileError(f"Cannot load {path}: it is nested far too deeply for fg.save to have written it.") from None
    except ValueError as error:
        stop = "" if "\n" in str(error) else "."  # none after lines of code
        raise FileError(f"Cannot load {path}: {error}{stop}") from None
    if like is not None:
        return leaves.arranged(found, contents.ties(), like, os.fspath(path))
    return found | contents.arrays | {name: contents.arrays[stored].copy() for name, stored in contents.ties().items()}
