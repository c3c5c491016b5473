"""Turning functions into machine code in this process."""

import ctypes
import functools
import itertools
import re
import sys
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from xxhash import xxh3_128_digest

from funcgrad.compiler.ir import host
from funcgrad.compiler.ir.llvm import POINTER, Function, Value
from funcgrad.compiler.runtime import disk_cache
from funcgrad.compiler.runtime.shielding import shielded

_PRELUDE = (
    'attributes #0 = { nounwind noinline "min-legal-vector-width"="512" }\n!0 = !{!"branch_weights", i32 1, i32 10000}'
)

_LIBRARIES_PER_ENGINE = 16

# Windows gets LLVM's older linker, which may put a library's code and constants any distance apart. It aborts if a
# 32-bit offset does not reach, so code there holds whole addresses.
_WINDOWS = sys.platform == "win32"
_ADDRESSING = {"reloc": "static", "codemodel": "jitdefault"} if _WINDOWS else {"reloc": "pic", "codemodel": "small"}
_WINDOWS_NAMES = {"hypotf": "_hypotf"}


class Library:
    """The addresses of some functions, whose code stays loaded while this is alive."""

    def __init__(self, addresses: dict[str, int]) -> None:
        self.addresses = addresses


_routines: dict[str, Function] = {}  # shared by all programs, and compiled once
_addresses: dict[str, int] = {}
_libraries: dict[bytes, weakref.ref[Library]] = {}  # by a hash of their text
# Holds LLVM's objects so that they are freed only inside `shielded`, and never by the garbage collector.
_loaded: dict[weakref.ref[Library], tuple[bytes, Any, Any]] = {}
_dropped: list[weakref.ref[Library]] = []
_library_numbers = itertools.count()


def immortal(item: Any) -> Any:
    """Never free `item`: a worker thread may still be running its code while Python exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))
    return item


@functools.cache
def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    flags = ",".join(f"{'+' if on else '-'}{name}" for name, on in host.features().items())
    return immortal(target.create_target_machine(llvm.get_host_cpu_name(), flags, opt=1, jit=True, **_ADDRESSING))


@functools.lru_cache(maxsize=1)
def _engine(generation: int) -> Any:
    """The current JIT engine. One leaks 9 KB per library until it is freed, so it is replaced after a few libraries."""
    return llvm.create_lljit_compiler(_machine(), use_jit_link=not _WINDOWS)


def routine(build: Callable[..., Function]) -> Callable[..., str]:
    """Decorate the builder of a native routine that all programs share.

    Calling the result builds the routine, once for each set of arguments, and returns its symbol name.
    """

    @functools.cache
    def name(*key: Hashable) -> str:
        symbol = "_".join(map(str, ("funcgrad", build.__name__, *key)))
        _routines[symbol] = build(*key)
        return symbol

    return name


def imported(library: ctypes.CDLL, name: str) -> str | None:
    """The symbol name by which programs can call a function of another library, or None if that lacks it."""
    if not hasattr(library, name):
        return None
    _addresses[name] = _address_in(library, name)  # type: ignore[assignment]
    return name


def external(name: str, address: int) -> str:
    """Let programs call the function at `address` by this name, so that their text holds no address."""
    _addresses[name] = address
    return name


def pointer_to(f: Function, name: str) -> Value:
    f.callees.setdefault(name, f"declare void @{name}()")
    return Value(f, f"@{name}", POINTER)


def data(f: Function, name: str, address: int) -> Value:
    """A pointer to memory of this process. The text holds only its name, so that the code can be kept on disk."""
    _addresses[name], f.callees[name] = address, f"@{name} = external global [0 x i64]"
    return Value(f, f"@{name}", POINTER)


def _address_in(library: ctypes.CDLL, name: str) -> int | None:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value


def _compile(functions: dict[str, Function], exports: Collection[str]) -> Library:
    callees = {name: text for f in functions.values() for name, text in f.callees.items() if name not in functions}
    text = "\n".join([_PRELUDE, *callees.values(), *(f.text(name) for name, f in functions.items())])
    key = xxh3_128_digest(text.encode())
    if library := key in _libraries and _libraries[key]():
        return library
    _unload_dropped()
    builder = llvm.JITLibraryBuilder().add_object_img(_stored_code(text)).add_current_process()
    for name in callees:
        if name in _addresses:
            builder.import_symbol(name, _addresses[name])
        elif name.startswith("Py"):
            builder.import_symbol(name, _address_in(ctypes.pythonapi, name))
        elif _WINDOWS and not name.startswith("llvm."):  # a global lookup could find an older C runtime
            builder.import_symbol(name, _address_in(ctypes.cdll.ucrtbase, _WINDOWS_NAMES.get(name, name)))
    for name in exports:
        builder.export_symbol(name)
    number = next(_library_numbers)
    engine = _engine(number // _LIBRARIES_PER_ENGINE)
    code = builder.link(engine, f"funcgrad{number}")
    library = Library({name: code[name] for name in exports})
    _libraries[key] = reference = weakref.ref(library, _dropped.append)
    _loaded[reference] = key, code, engine
    return library


def _unload_dropped() -> None:
    while _dropped:
        key, code, _ = _loaded.pop(reference := _dropped.pop())
        code.close()
        if _libraries.get(key) is reference:
            del _libraries[key]


def _stored_code(text: str) -> bytes:
    if "inttoptr (i64" in text:  # an address holds for this process only
        return _object_code(text)
    return disk_cache.cached(f"{_machine_key()}\n{text}", lambda: _object_code(text))


@functools.cache
def _machine_key() -> str:
    """All but the text that decides the object code. This file holds the passes and the options."""
    recipe = xxh3_128_digest(__loader__.get_data(__file__))  # type: ignore[name-defined]
    host_parts = llvm.get_process_triple(), llvm.get_host_cpu_name(), sorted(host.features().items())
    return repr((recipe, llvmlite.__version__, llvm.llvm_version_info, *host_parts))


def _object_code(text: str) -> bytes:
    try:
        return _emit(text)
    except RuntimeError:
        # LLVM 22's SROA merges the stores that fill a vector at the one with the highest address, which need not run
        # last, and so uses a value before its definition. It skips overlapping stores, so emit each vector store twice.
        return _emit(re.sub(r"(?m)^store <.*$", r"\g<0>\n\g<0>", text))


def _emit(text: str) -> bytes:
    machine = _machine()
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        with llvm.create_pipeline_tuning_options() as options, llvm.create_pass_builder(machine, options) as builder:
            _passes().run(module, builder)
        module.verify()
        return machine.emit_object(module)


@functools.cache  # llvmlite never frees one
def _passes() -> Any:
    """Only SROA and CFG cleanup, since the emitted code is already vectorised and has no common subexpressions."""
    manager = llvm.create_new_module_pass_manager()
    manager.add_sroa_pass()
    manager.add_simplify_cfg_pass()
    return manager


def _link_routines(names: Iterable[str]) -> None:
    missing, pending = {}, list(names)
    while pending:
        name = pending.pop()
        if name in _routines and name not in _addresses and name not in missing:
            missing[name] = _routines[name]
            pending += missing[name].callees
    if missing:
        _addresses.update(immortal(_compile(missing, missing)).addresses)


def address_of(name: str) -> int:
    if name not in _addresses:
        shielded(lambda: _link_routines([name]))
    return _addresses[name]


def link(functions: dict[str, Function], entry: str) -> Library:
    """A library that exports `entry`. After it is garbage collected, the next compilation unloads its code."""

    def work() -> Library:
        _link_routines(name for f in functions.values() for name in f.callees)
        return _compile(functions, [entry])

    return shielded(work)
