"""The old names of modules that pickles refer to, so that a transformed function which was saved still loads."""

import importlib
import sys

_MOVED = {
    "funcgrad.compiler.jit": "funcgrad.control.jit",
    "funcgrad.compiler.retracing": "funcgrad.control.retracing",
    "funcgrad.transforms.pickling": "funcgrad.pickling.functions",
    "funcgrad.transforms.sources": "funcgrad.pickling.sources",
}


def alias_old_names() -> None:
    sys.modules.update({old: importlib.import_module(new) for old, new in _MOVED.items()})
