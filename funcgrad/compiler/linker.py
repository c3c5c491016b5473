"""Turning functions into machine code in this process."""

import ctypes
import functools
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import llvmlite.binding as llvm
from xxhash import xxh3_128_digest

from funcgrad.compiler import host
from funcgrad.compiler.builder import POINTER, Function, Value

_PRELUDE = (
    'attributes #0 = { nounwind noinline "min-legal-vector-width"="512" }\n!0 = !{!"branch_weights", i32 1, i32 10000}'
)

_lock = threading.RLock()
_library_numbers = itertools.count()
_routines: dict[str, Function] = {}  # shared by all programs, and compiled once
_addresses: dict[str, int] = {}
_libraries: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def immortal(item: Any) -> Any:
    """Never free `item`: a worker thread may still be running its code while Python exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))
    return item


@functools.cache
def _engine() -> tuple[Any, Any]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    flags = ",".join(f"{'+' if on else '-'}{name}" for name, on in host.features().items())
    machine = target.create_target_machine(
        llvm.get_host_cpu_name(), flags, opt=1, reloc="pic", codemodel="small", jit=True
    )
    return immortal(machine), immortal(llvm.create_lljit_compiler(machine, use_jit_link=sys.platform != "win32"))


def routine(build: Callable[..., Function]) -> Callable[..., str]:
    """Make a builder of a function into a source of its name. All programs share the function."""

    @functools.cache
    def name(*key: Hashable) -> str:
        symbol = "_".join(map(str, ("funcgrad", build.__name__, *key)))
        _routines[symbol] = build(*key)
        return symbol

    return name


def pointer_to(f: Function, name: str) -> Value:
    f.callees.setdefault(name, f"declare void @{name}()")
    return Value(f, f"@{name}", POINTER)


def _compile(functions: dict[str, Function], exports: Iterable[str]) -> Any:
    callees = {name: text for f in functions.values() for name, text in f.callees.items() if name not in functions}
    text = "\n".join([_PRELUDE, *callees.values(), *(f.text(name) for name, f in functions.items())])
    key = xxh3_128_digest(text.encode())
    library = _libraries.get(key)
    if library is None:
        machine, jit = _engine()
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            module.verify()
            _simplify(module, machine)
            builder = llvm.JITLibraryBuilder().add_object_img(machine.emit_object(module)).add_current_process()
        for name in callees:
            if name in _addresses:
                builder.import_symbol(name, _addresses[name])
            elif name.startswith("Py"):
                builder.import_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)
        for name in exports:
            builder.export_symbol(name)
        library = _libraries[key] = builder.link(jit, f"funcgrad{next(_library_numbers)}")
    return library


def _simplify(module: Any, machine: Any) -> None:
    """The code is vectorised and shares its subexpressions already, so all it needs is variables in registers."""
    with llvm.create_pipeline_tuning_options() as options, llvm.create_pass_builder(machine, options) as passes:
        manager = llvm.create_new_module_pass_manager()
        manager.add_sroa_pass()
        manager.add_simplify_cfg_pass()
        manager.run(module, passes)
        manager.close()


def _link_routines(names: Iterable[str]) -> None:
    missing, pending = {}, list(names)
    while pending:
        name = pending.pop()
        if name in _routines and name not in _addresses and name not in missing:
            missing[name] = _routines[name]
            pending += missing[name].callees
    if missing:
        library = immortal(_compile(missing, missing))
        _addresses.update({name: library[name] for name in missing})


def address_of(name: str) -> int:
    with _lock:
        _link_routines([name])
        return _addresses[name]


def link(functions: dict[str, Function], entry: str) -> Any:
    """A library that maps `entry` to its address, and is unloaded when it is dropped."""
    with _lock:
        _link_routines(name for f in functions.values() for name in f.callees)
        return _compile(functions, [entry])
