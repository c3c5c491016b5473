"""An index of shards, such as `model.safetensors.index.json`, whose `weight_map` gives each tensor's file."""

from pathlib import Path, PureWindowsPath
from typing import Any

from funcgrad.storage import conversions, safetensors_format
from funcgrad.storage.contents import Contents


def _shard(folder: Path, file: str) -> Contents:
    # Judged by its spelling, on any system: a download cache makes each shard a link to a file elsewhere.
    spelling, path = PureWindowsPath(file), folder / file
    if spelling.anchor or ".." in spelling.parts:
        raise ValueError(f"the shard {file!r} lies outside the index's folder. Move it there, and correct the index")
    if path.suffix.lower() != ".safetensors":
        raise ValueError(
            f"the shard {file!r} is not a safetensors file. Convert each shard, and put the new names in the index. "
            + conversions.advice(path)
        )
    if not path.is_file():
        raise ValueError(f"the shard {file!r} is missing. Put every shard in the index's folder")
    path.open("rb").close()  # Python's errors name the file and the cause, where safetensors' do not
    try:
        return safetensors_format.read(path)
    except ValueError as error:
        raise ValueError(f"in the shard {file!r}, {error}") from None


def read(path: Path, index: dict[str, Any]) -> Contents:
    places, metadata = index["weight_map"], index.get("metadata")
    if not (isinstance(places, dict) and places and all(type(file) is str for file in places.values())):
        raise ValueError('an index of shards needs a "weight_map" that gives the name of a file for each tensor')
    shards = {file: _shard(path.parent, file) for file in dict.fromkeys(places.values())}
    homes = dict(places)
    for file, shard in shards.items():
        for name in (shard.arrays.keys() | shard.notes.keys()) - places.keys():
            if homes.setdefault(name, file) != file:
                raise ValueError(f"the shards {homes[name]!r} and {file!r} both hold {name!r}. List it in the index")
    merged = Contents({}, {}, {name: x for shard in shards.values() for name, x in shard.metadata.items()})
    merged.metadata.update(metadata if isinstance(metadata, dict) else {})
    for name, file in sorted(homes.items()):
        if name in shards[file].arrays:
            merged.arrays[name] = shards[file].arrays[name]
        if name in shards[file].notes:
            merged.notes[name] = shards[file].notes[name]
    if absent := sorted(places.keys() - merged.arrays.keys() - merged.notes.keys() - merged.ties().keys()):
        raise ValueError(
            f"the shard {places[absent[0]]!r} lacks {absent[0]!r}, which the index puts there. Take the index and the "
            "shards from the same save"
        )
    return merged
