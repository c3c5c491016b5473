"""The safetensors format. Its metadata holds the version, a checksum and the notes."""

import json
from pathlib import Path

import numpy as np
import xxhash

from funcgrad.storage.contents import VERSION, Contents, check_version

_VERSION, _CHECKSUM, _NOTE, _COMPLEX = "funcgrad.version", "funcgrad.xxh3", "funcgrad.note.", "funcgrad.complex128."
_READABLE = {"BOOL", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64", "F16", "BF16", "F32", "F64", "C64"}


def _checksum(contents: Contents) -> str:
    arrays = sorted(contents.arrays.items())
    outline = [[[name, x.dtype.name, x.shape] for name, x in arrays], sorted(contents.notes.items())]
    digest = xxhash.xxh3_64(json.dumps(outline).encode())
    for _, x in arrays:
        digest.update(x.reshape(-1).data)
    return digest.hexdigest()


def write(path: Path, contents: Contents) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    pairs = {name: x[..., None].view(np.float64) for name, x in contents.arrays.items() if x.dtype == np.complex128}
    metadata = {_VERSION: str(VERSION), _CHECKSUM: _checksum(contents)}
    metadata |= {_NOTE + name: note for name, note in contents.notes.items()}
    metadata |= {_COMPLEX + name: "real, imaginary" for name in pairs}
    try:
        save_file(contents.arrays | pairs, path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from None


def _widened_bfloat16(path: Path) -> dict[str, np.ndarray]:
    """NumPy has no bfloat16, which is the upper half of a float32."""
    from safetensors import deserialize

    return {
        name: (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32).reshape(tensor["shape"])
        for name, tensor in deserialize(path.read_bytes())
        if tensor["dtype"] == "BF16"
    }


def read(path: Path) -> Contents:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="np", backend="pread") as file:  # a mapping would double the resident memory
            metadata = file.metadata() or {}
            check_version(metadata.get(_VERSION, VERSION))  # other programs' files state none
            dtypes = {name: file.get_slice(name).get_dtype() for name in sorted(file.keys())}
            for name, dtype in dtypes.items():
                if dtype not in _READABLE:
                    raise ValueError(f"{name!r} has dtype {dtype}, which NumPy lacks. Save it as float32")
            widened = _widened_bfloat16(path) if "BF16" in dtypes.values() else {}
            arrays = {name: widened[name] if name in widened else file.get_tensor(name) for name in dtypes}
    except SafetensorError as error:
        raise ValueError(f"it is truncated, damaged or not a safetensors file ({error})") from None
    for name, x in arrays.items():
        if _COMPLEX + name in metadata:
            arrays[name] = x.view(np.complex128).reshape(x.shape[:-1])
    notes = {key.removeprefix(_NOTE): x for key, x in metadata.items() if key.startswith(_NOTE)}
    contents = Contents(arrays, notes, {} if _VERSION in metadata or _CHECKSUM in metadata else metadata)
    if (_VERSION in metadata or _CHECKSUM in metadata) and metadata.get(_CHECKSUM) != _checksum(contents):
        raise ValueError("it is damaged: its contents do not match their checksum")
    return contents
