"""A cache that evicts the least recently used entry."""

from collections import OrderedDict
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class LRUCache(Generic[K, V]):
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._entries: OrderedDict[K, V] = OrderedDict()
        self._latest: tuple[K, V] | None = None

    def get(self, key: K) -> V | None:
        """The latest hit is tried first, since a large key is slow to hash."""
        if (latest := self._latest) is not None and latest[0] == key:
            return latest[1]
        if (value := self._entries.get(key)) is not None:
            self._entries.move_to_end(key)
            self._latest = key, value
        return value

    def peek(self, key: K) -> V | None:
        """`get`, but it does not count as a use."""
        return self._entries.get(key)

    def put(self, key: K, value: V) -> V:
        self._entries[key], self._latest = value, None
        if len(self._entries) > self._limit:
            self._entries.popitem(last=False)
        return value

    def latest_keys(self) -> list[K]:
        """The most recently used first."""
        return list(reversed(self._entries))

    def clear(self) -> None:
        self._entries.clear()
        self._latest = None
