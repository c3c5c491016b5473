"""Matching the names that code mentions with the objects that have members of those names."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from funcgrad.watching.bytecode import CELL, READ, WHOLE, Use

# The members of one object: its `__dict__`, or anything else with `keys` and `get`.
Members: TypeAlias = Any


class _Group:
    """Namespaces that are searched together: those of one class's instances, or one class, module or function."""

    def __init__(self, users: bool) -> None:
        self.names: set[str] = set()
        self.members: list[Members] = []
        self.users = users  # False for a library's class or module, which never counts as read in full


class MemberIndex:
    """Joins objects with the uses of their members' names, which may be added in any order.

    `found((members, name, use))` is called once for each pair that matches.
    """

    def __init__(self, found: Callable[[tuple[Members, str, Use]], None]) -> None:
        self._found = found
        self._uses: dict[str, set[Use]] = collections.defaultdict(set)
        self._groups: dict[int, _Group] = {}
        self._by_owner: dict[int, list[tuple[Members, _Group]]] = {}
        self._first_names: list[tuple[Members, frozenset[str]]] = []
        self._exposed: set[int] = set()
        self._exposing_all = False

    def add_uses(self, uses: Iterable[Use]) -> None:
        new = collections.defaultdict(list)
        for use in uses:
            if use not in self._uses[use.name]:
                self._uses[use.name].add(use)
                new[use.name].append(use)
        for group in self._groups.values() if new else ():
            for name in group.names.intersection(new):
                for members in group.members:
                    self._match(members, name, new[name])

    def add(self, owner: Any, members: Members, users: bool, like: Any = None) -> None:
        """Index an object's members. Objects with the same `like`, such as their class, share one set of names."""
        group = self._groups.setdefault(id(members if like is None else like), _Group(users))
        names = frozenset(members.keys())
        group.names |= names
        group.members.append(members)
        self._by_owner.setdefault(id(owner), []).append((members, group))
        if users:
            self._first_names.append((members, names))
        for name in names.intersection(self._uses):
            self._match(members, name, self._uses[name])
        if self._exposing_all and users:
            self._expose(members)

    def __contains__(self, owner: Any) -> bool:
        return id(owner) in self._by_owner

    def _match(self, members: Members, name: str, uses: Iterable[Use]) -> None:
        if name in members.keys():  # noqa: SIM118
            for use in uses:
                self._found((members, name, use))

    def _expose(self, members: Members) -> None:
        if id(members) not in self._exposed:
            self._exposed.add(id(members))
            for name in list(members.keys()):
                if type(name) is str and not name.startswith(("__", CELL)):
                    self._found((members, name, WHOLE))

    def expose(self, owner: Any) -> None:
        """Count every attribute of an object and of its classes as read."""
        for x in (owner, *(owner if issubclass(type(owner), type) else type(owner)).__mro__):
            for members, group in self._by_owner.get(id(x), ()):
                if group.users:
                    self._expose(members)

    def expose_all(self) -> None:
        if not self._exposing_all:
            self._exposing_all = True
            for members, _ in self._first_names:
                self._expose(members)

    def made(self) -> Iterator[tuple[Members, str, Use]]:
        """The uses of members that were created after their object was added."""
        for members, first in self._first_names:
            for name in members.keys() - first:
                yield from ((members, name, use) for use in self._uses.get(name, ()))

    def exposed(self) -> Iterator[Members]:
        """The namespaces that count as read in full, so that adding any member is a change."""
        return (members for members, _ in self._first_names if id(members) in self._exposed)

    def missing(self) -> Iterator[tuple[Members, frozenset[str]]]:
        """For each object, the attribute names that the code reads and the object lacks.

        Adding one later is a change, since it would shadow a class attribute or a default of `getattr`.
        """
        read = (name for name, uses in self._uses.items() if any(use.mode & READ for use in uses))
        lacking = functools.cache(frozenset(name for name in read if not name.startswith(CELL)).difference)
        for members, first in self._first_names:
            if not isinstance(members, Fixed) and (names := lacking(first.union(members.keys()))):
                yield members, names


class Fixed(dict[str, tuple[Any, Callable[[], Any]]]):
    """Members that are in no `__dict__`: slots and closure cells. Maps each name to its owner and a getter."""
