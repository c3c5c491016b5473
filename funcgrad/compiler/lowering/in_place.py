"""Finding the carries of a loop that can be changed where they lie, so that a step costs only the rows it touches."""

from collections import defaultdict

from funcgrad.compiler.ir.arrays import TINY, size_of
from funcgrad.core.graph import Atom, Graph, Node
from funcgrad.ops.indexing import add_at, getitem, setitem


def overwritable(body: Graph, consts: int, carries: int) -> dict[int, list[Atom]]:
    """For each such carry, the versions of it that are read and then overwritten. One that never changes has none."""
    users: defaultdict[Atom, list[Node]] = defaultdict(list)
    for node in body.nodes:
        for atom in node.inputs:
            users[atom].append(node)
    found = {}
    for i, (first, last) in enumerate(zip(body.inputs[consts : consts + carries], body.outputs, strict=False)):
        versions = [] if first is last else _versions(first, last, body, users)
        if versions is not None and size_of(first.type) > TINY:
            found[i] = versions
    return found


def _versions(first: Atom, last: Atom, body: Graph, users: dict[Atom, list[Node]]) -> list[Atom] | None:
    """Each version must be read only by indexing, and before the one write that makes the next."""
    versions, reads, writes = [first], list(users[last]), []
    while (version := versions[-1]) is not last:
        if not users[version] or users[version][-1].primitive not in (setitem, add_at):
            return None
        *earlier, write = users[version]
        if write.inputs[0] is not version or version in write.inputs[1:]:
            return None
        reads += earlier
        writes.append(write)
        versions.append(write.outputs[0])
    if any(read.primitive is not getitem or read.inputs[0] not in versions for read in reads):
        return None
    if sum(atom in versions for atom in body.outputs) > 1 or any(x in versions for r in reads for x in r.inputs[1:]):
        return None
    # Large blocks are better fused into one pass that fills the other buffer.
    parts = [*(read.outputs[0] for read in reads), *(write.inputs[1] for write in writes)]
    return versions if sum(size_of(part.type) for part in parts) <= size_of(first.type) // 2 else None
