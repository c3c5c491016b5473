"""The JSON format. What a strict parser would refuse or round, such as NaN or 2**63 - 1, is written as a string."""

import collections
import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from funcgrad.storage import shards
from funcgrad.storage.contents import DTYPES, VERSION, Contents, check_version

_EXACT_INTEGERS = 2**53  # beyond it, a parser that has only doubles rounds
_MOST_AXES = 64  # NumPy's limit


def _bits(x: np.ndarray) -> np.ndarray:
    return x.view(f"u{x.itemsize}")


def _to_numbers(array: np.ndarray) -> list[Any]:
    x = array.reshape(-1).view(array.real.dtype)
    if x.dtype.kind != "f":
        return [n if abs(n) <= _EXACT_INTEGERS else str(n) for n in x.tolist()]
    finite = np.where(np.isfinite(x), x, 0)
    if x.dtype != np.float64:
        # 0.1 reads better than 0.10000000149011612, but a few short forms round wrongly by way of a double.
        short = finite.astype(str).astype(np.float64)
        finite = np.where(short.astype(x.dtype) == finite, short, finite)
    numbers, bits, usual_nan = finite.tolist(), _bits(x), _bits(np.array(np.nan, x.dtype))
    for i in np.flatnonzero(~np.isfinite(x)):
        numbers[i] = str(x[i]) if np.isinf(x[i]) or bits[i] == usual_nan else f"nan:{bits[i]:x}"
    return numbers


def write(path: Path, contents: Contents) -> None:
    def section(entries: dict[str, Any]) -> str:
        lines = (json.dumps({name: x}, ensure_ascii=False)[1:-1] for name, x in entries.items())
        return "{" + ",".join(f"\n    {line}" for line in lines) + "\n  }"

    arrays = {n: {"dtype": x.dtype.name, "shape": x.shape, "data": _to_numbers(x)} for n, x in contents.arrays.items()}
    text = f'{{\n  "funcgrad": {VERSION},\n  "arrays": {section(arrays)},\n  "notes": {section(contents.notes)}\n}}\n'
    path.write_text(text, "utf-8")


def _whole(x: Any) -> Any:
    """`1` for `1.0`, which JSON does not tell apart."""
    return int(x) if type(x) is float and x.is_integer() and abs(x) <= _EXACT_INTEGERS else x


def _entry(x: Any, dtype: np.dtype) -> Any:
    if dtype.kind == "b":
        if type(x) is bool:
            return x
    elif dtype.kind != "f":
        if type(_whole(x)) is int or (type(x) is str and re.fullmatch("-?[0-9]+", x)):
            return int(x)
    elif (type(x) in (int, float) and math.isfinite(x)) or x in ("nan", "inf", "-inf"):
        return float(x)
    elif type(x) is str and re.fullmatch("nan:[0-9a-f]+", x):
        return math.nan
    elif type(x) is float:
        raise ValueError(f'it holds a bare {x}, which JSON lacks. Write "{x}", in quotes')
    raise ValueError(f"{x!r:.40} is not a value of dtype {dtype}")


def _to_array(record: Any) -> np.ndarray:
    match record:
        case {"dtype": str(dtype), "shape": list(shape), "data": list(data)} if dtype in DTYPES:
            shape, part = [*map(_whole, shape)], np.empty(0, dtype).real.dtype
        case _:
            raise ValueError(f"it needs a shape, a list of data and one of the dtypes {', '.join(DTYPES)}")
    if len(shape) > _MOST_AXES or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"{shape!r:.60} is not a shape")
    if math.prod(shape) * (1 if part == dtype else 2) != len(data):
        raise ValueError(f"{len(data)} numbers do not fill a {dtype} array of shape {shape!r:.60}")
    with np.errstate(over="raise"):
        x = np.array([_entry(number, part) for number in data], part)
    for i in np.flatnonzero(np.isnan(x)):
        if payload := data[i].partition(":")[2]:
            _bits(x)[i] = int(payload, 16)
            if not np.isnan(x[i]):
                raise ValueError(f"{data[i]!r} is not a NaN of dtype {part}")
    return x.view(dtype).reshape(shape)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        raise ValueError(f"the key {collections.Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is repeated")
    return entries


def read(path: Path) -> Contents:
    try:
        document = json.loads(
            path.read_bytes(), object_pairs_hook=_without_repeats, parse_int=lambda n: -0.0 if n == "-0" else int(n)
        )
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is truncated, damaged or not JSON in UTF-8 ({error})") from None
    if not isinstance(document, dict) or not document.keys() & {"funcgrad", "weight_map"}:
        raise ValueError('fg.save did not write it, since it has no "funcgrad" key, and it is no index of shards')
    if "funcgrad" not in document:
        return shards.read(path, document)
    check_version(_whole(document["funcgrad"]))
    records, notes = document.get("arrays"), document.get("notes")
    if not (isinstance(records, dict) and isinstance(notes, dict) and all(type(x) is str for x in notes.values())):
        raise ValueError('it needs an object "arrays", and an object "notes" that holds strings')
    arrays = {}
    for name, record in records.items():
        try:
            arrays[name] = _to_array(record)
        except (ValueError, ArithmeticError) as error:
            raise ValueError(f"the array {name!r} is damaged: {error}") from None
    return Contents(arrays, notes, {})
