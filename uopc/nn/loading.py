"""What `load_state_dict` tells an object whose members depend on the state that it is given."""

from collections.abc import Callable, Container
from typing import NamedTuple


class Loading(NamedTuple):
    """The argument of `_members_to_load`."""

    names: Container[str]
    path: str  # Of the object.
    when_done: list[Callable[[], object]]  # Called only if the whole state has been loaded.

    def has(self, member: str) -> bool:
        return self.path + member in self.names
