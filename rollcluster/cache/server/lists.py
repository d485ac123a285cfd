"""Circular, doubly linked lists in the shared memory, which only the master reads.

A node is the index of two words, which hold the next node and the previous one. A list is known by
its head, a node that belongs to no record.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from rollcluster.cache.server.arena import Arena


@dataclass(eq=False, slots=True)
class _Cursor:
    head: int
    node: int  # the last that it has visited


class Lists:
    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._cursors: list[_Cursor] = []

    def make_empty(self, head: int) -> None:
        words = self._arena.words
        words[head] = words[head + 1] = head

    def first(self, head: int) -> int:
        """0 if it is empty."""
        node = self._arena.words[head]
        return 0 if node == head else node

    def last(self, head: int) -> int:
        """0 if it is empty."""
        node = self._arena.words[head + 1]
        return 0 if node == head else node

    def walk(self, head: int) -> Iterator[int]:
        """The list may change meanwhile. A node that stays is met, twice if it goes to the end."""
        cursor = _Cursor(head, head)
        self._cursors.append(cursor)
        try:
            while (node := self._arena.words[cursor.node]) != head:
                cursor.node = node
                yield node
        finally:
            self._cursors.remove(cursor)

    def append(self, head: int, node: int) -> None:
        words = self._arena.words
        last = words[node + 1] = words[head + 1]
        words[node] = head
        words[last] = words[head + 1] = node

    def remove(self, node: int) -> None:
        words = self._arena.words
        following, previous = words[node], words[node + 1]
        words[previous], words[following + 1] = following, previous
        if self._cursors:
            self._move_cursors(node, previous)

    def replace(self, node: int, copy: int) -> None:
        words = self._arena.words
        words[words[copy] + 1] = words[words[copy + 1]] = copy
        self._move_cursors(node, copy)

    def move_all(self, source: int, target: int) -> None:
        """Append one list's nodes to another, at a cost that does not depend on their number."""
        if first := self.first(source):
            words = self._arena.words
            last, before = words[source + 1], words[target + 1]
            words[before], words[first + 1] = first, before
            words[last], words[target + 1] = target, last
            self.make_empty(source)
        for cursor in self._cursors:
            if cursor.head == source:
                cursor.node = source

    def _move_cursors(self, source: int, target: int) -> None:
        for cursor in self._cursors:
            if cursor.node == source:
                cursor.node = target
