"""`save` and `load`."""

import os
import tempfile
from pathlib import Path
from types import ModuleType

from funcgrad.core.errors import ArgumentError, FileError
from funcgrad.core.types import Tree
from funcgrad.storage import json_format, leaves, safetensors_format

_FORMATS = {".safetensors": safetensors_format, ".json": json_format}


def _format_of(path: str | os.PathLike[str], caller: str) -> ModuleType:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"{caller}: the path comes first, but the first argument is a {type(path).__name__}.")
    if (suffix := Path(path).suffix.lower()) not in _FORMATS:
        raise FileError(f"{caller}: the name {path} must end in {' or '.join(_FORMATS)}, which chooses the format.")
    return _FORMATS[suffix]


def save(path: str | os.PathLike[str], tree: Tree) -> None:
    """Write a tree of arrays, scalars, strings and `Generator`s to a `.safetensors` or `.json` file.

    The file is replaced in one step, so a save that fails, is killed or loses power leaves the previous one whole.
    """
    file_format, contents, target = _format_of(path, "save"), leaves.to_contents(tree), Path(path).resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
            draft, ordinary = Path(folder, "draft"), Path(folder, "ordinary")
            file_format.write(draft, contents)
            with draft.open("rb+") as file:  # or a power cut could keep the rename and lose the contents
                os.fsync(file.fileno())
            ordinary.touch()  # safetensors makes private files; this one shows what the umask allows
            draft.chmod((target if target.exists() else ordinary).stat().st_mode)
            draft.replace(target)
    except OSError as error:
        cause = f"{error.strerror or error}. Nothing was changed in saving"
        raise (OSError(error.errno, cause, os.fspath(path)) if error.errno else OSError(f"{cause}: {path}")) from None


def load(path: str | os.PathLike[str], like: Tree = None) -> Tree:
    """Read a file that `save` wrote, or any safetensors file. No code from the file is ever run.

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
        raise FileError(f"Cannot load {path}: {error}.") from None
    return found | contents.arrays if like is None else leaves.arranged(found, like, os.fspath(path))
