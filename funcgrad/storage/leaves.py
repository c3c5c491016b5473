"""Between a tree and a file's contents."""

from typing import Any

import numpy as np

from funcgrad.core import tree
from funcgrad.core.errors import ArgumentError, ShapeError
from funcgrad.core.tracer import is_traced
from funcgrad.core.types import PYTHON_DTYPES, Tree, type_of
from funcgrad.nn.freezing import Frozen, is_frozen
from funcgrad.numpy.arrays.operands import operand
from funcgrad.storage import generators
from funcgrad.storage.contents import DTYPES, Contents
from funcgrad.storage.names import leaf_names

_MOST_LISTED = 5


def _named_leaves(source: Tree) -> tuple[dict[str, Any], tree.TreeDef]:
    """Strings and bools count as leaves here, or `load` would quietly return those of `like`."""
    found, treedef = tree.flatten(source, lambda x: is_frozen(x) or type(x) in (str, bool))
    return dict(zip(leaf_names(treedef), found, strict=True)), treedef


def _thawed(x: Any) -> Any:
    return x.value if is_frozen(x) else x


def _as_array(x: Any, what: str) -> np.ndarray:
    if is_traced(x):
        raise ArgumentError(f"{what} is traced. Return it from the transformed function, and use the file outside.")
    x = np.asarray(operand(x, what))
    if x.dtype.name not in DTYPES:
        raise ArgumentError(f"{what} has dtype {x.dtype}, which differs between machines. Convert it with astype.")
    return x


def to_contents(source: Tree) -> Contents:
    contents = Contents({}, {}, {})
    for name, leaf in _named_leaves(source)[0].items():
        x = _thawed(leaf)
        if type(x) is str:
            contents.notes[name] = f"text:{x}"
        elif type(x) is np.random.Generator:
            contents.notes[name] = f"generator:{generators.to_text(x)}"
        elif type(x) is int and x.bit_length() > 63:
            contents.notes[name] = f"integer:{x}"
        else:
            array = _as_array(x, f"save: the leaf {name!r}")
            contents.arrays[name] = np.asarray(array, array.dtype.name, order="C")
            if type(x) in PYTHON_DTYPES or isinstance(x, np.generic):
                contents.notes[name] = "scalar:python" if type(x) in PYTHON_DTYPES else "scalar:numpy"
    return contents


def to_leaves(contents: Contents) -> dict[str, Any]:
    leaves: dict[str, Any] = dict(contents.arrays)
    for name, note in contents.notes.items():
        array = contents.arrays.get(name)
        match note.split(":", 1):
            case ["text", text] if array is None:
                leaves[name] = text
            case ["generator", text] if array is None:
                leaves[name] = generators.from_text(text)
            case ["integer", text] if array is None:
                leaves[name] = int(text)
            case ["scalar", "python" | "numpy" as owner] if array is not None and array.ndim == 0:
                leaves[name] = array.item() if owner == "python" else array[()]
            case _:
                raise ValueError(f"the note {note!r:.60} does not fit the leaf {name!r}")
    return leaves


def _kind(x: Any, what: str) -> str:
    if type(x) in (str, np.random.Generator):
        return f"a {type(x).__name__}"
    x = np.int64(0) if type(x) is int else _as_array(x, what)
    return str(type_of(x)._replace(dtype=np.dtype(x.dtype.name)))


def _listed(names: list[str]) -> str:
    rest = len(names) - _MOST_LISTED
    return ", ".join(map(repr, names[:_MOST_LISTED])) + (f" and {rest} more" if rest > 0 else "")


def arranged(leaves: dict[str, Any], ties: dict[str, str], like: Tree, file: str) -> Tree:
    """The leaves in the structure of `like`, which they must fit exactly. Any of a tied array's names will do."""
    wanted, treedef = _named_leaves(like)
    tied = {name: leaves[stored].copy() for name, stored in ties.items() if name in wanted}
    renamed = {ties[name] for name in tied} - wanted.keys()
    leaves = {name: x for name, x in leaves.items() if name not in renamed} | tied
    repair = "Pass like= a tree built as the saved one was, or leave it out to see what the file holds."
    missing, extra = [name for name in wanted if name not in leaves], [name for name in leaves if name not in wanted]
    if missing or extra:
        faults = [f"{how} {_listed(names)}" for how, names in (("lacks", missing), ("also holds", extra)) if names]
        raise ShapeError(f"{file} does not fit the tree: it {', and '.join(faults)}. {repair}")
    for name, model in wanted.items():
        saved, expected = (_kind(x, f"load: the leaf {name!r}") for x in (leaves[name], _thawed(model)))
        # A Python number has no dtype to insist on: a loss that starts as 0.0 may be saved as a float32.
        if saved != expected and not (type(model) in PYTHON_DTYPES and saved.endswith("[]")):
            raise ShapeError(f"{file} holds {saved} at {name!r}, where the tree has {expected}. {repair}")
    return tree.unflatten(treedef, [Frozen(leaves[n]) if is_frozen(x) else leaves[n] for n, x in wanted.items()])
