"""Learns which Python objects a traced function reads, and which it mutates.

The watcher starts from the function's arguments, closure and globals, and takes a snapshot of each
object that it visits. Comparing the snapshots afterwards shows the mutations. Reads are found in
three ways, and whatever is read is visited in turn:

- A container counts as read whole.
- An instance of a Python class reports each attribute that is read: its class is hooked meanwhile.
- A class or a module cannot, so each name in the code counts as read.

In objects that are reached from an argument, every read is guarded. In the closure and globals only
the paths to tensors are, so that a counter or a log there costs no new trace.
"""

from __future__ import annotations

import threading
import types
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from uopc.tensor.jit import members
from uopc.tensor.jit.members import MISSING, ById, MemberKey, definitions_in, is_descriptor
from uopc.tensor.pytree import leaves_of
from uopc.tensor.tensor import Tensor
from uopc.util.forks import hold_across_forks

_MAX_ITEMS = 10_000  # Checking a larger container on every call would cost more than jit saves.
_MAX_BYTES = 16 << 20  # Likewise, of an array.
_EXPOSES_EVERYTHING = ("__dict__", "__reduce_ex__")  # As `vars` and `copy` ask for them.
_DICT, _CLASS = MemberKey(True, "__dict__"), MemberKey(True, "__class__")
# A write counts as a read: if it changes nothing now, a replay may skip it only while that holds.
_HOOKED = ("__getattribute__", "__setattr__")
_hooks: dict[type, tuple[set[Watcher], dict[str, Any]]] = {}  # With the methods that they replaced.
_HOOKS_LOCK = threading.RLock()  # Several threads may be tracing.
hold_across_forks(_HOOKS_LOCK)


class AccessPath(NamedTuple):
    """How to reach a value, as in `self.layers[0].bias`."""

    root: int | ById  # An index among the call's roots, or a fixed object such as a closure's cell.
    keys: tuple[MemberKey, ...] = ()

    def __truediv__(self, key: MemberKey) -> AccessPath:
        return AccessPath(self.root, (*self.keys, key))

    def __str__(self) -> str:
        shown = [key for key in self.keys if key.name not in ("__self__", "cell_contents")]
        return "".join(map(str, shown))


@dataclass(eq=False)
class WatchedObject:
    value: Any
    path: AccessPath
    from_argument: bool  # Otherwise it was reached only from a closure or from globals.
    snapshot: dict[MemberKey, Any]  # Its members when it was first visited.
    reads: dict[MemberKey, Any] = field(default_factory=dict)  # Including those from its class.
    is_read_whole: bool = False  # Whether it matters which members it has.
    always_guarded: set[MemberKey] = field(default_factory=set)  # See `Watcher.guard_path`.

    def guards_value_of(self, key: MemberKey) -> bool:
        is_private = key.is_attribute and key.name[:1] == "_" and not members.is_dunder(key.name)
        return self.from_argument and not (is_private and members.has_caches(self.value))

    def has_method(self, key: MemberKey) -> bool:
        """Whether a read found a method, or another descriptor that a class supplies."""
        is_from_class = key not in self.snapshot or isinstance(self.value, type)
        return is_from_class and is_descriptor(self.reads[key])


class Mutation(NamedTuple):
    owner: WatchedObject
    key: MemberKey
    old: Any
    new: Any


def holds_a_tensor(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in leaves_of(value))


class Watcher:
    def __init__(self, roots: Sequence[Any]) -> None:
        """`roots` are the function, and the objects among its arguments."""
        self._roots = roots
        self.objects: dict[int, WatchedObject] = {}  # By id.
        self.buffers: dict[ById, Any] = {}  # The contents of each array or set.
        self.unguardable = ""  # Why no guard can tell whether a later call would do the same.
        self._worklist: list[tuple[Any, AccessPath, bool]] = []  # The arguments of `_visit`.
        self._seen_functions: set[ById] = set()
        self._seen_holders: set[ById] = set()
        self._names_in_code: set[str] = set()
        self._probed_names: set[str] = set()  # Those that `getattr` may have found missing.
        self._namespaces: dict[WatchedObject, None] = {}  # Classes and modules, from arguments.
        self._instances: list[WatchedObject] = []  # From arguments, until their class is watched.
        self._must_match_names = False  # Whether any of the four above has grown.
        self._is_running = False
        self._is_visiting = False  # If so, a read is the watcher's and not the function's.
        # Threads that begin later may be doing the function's work.
        self._unrelated_threads = {*threading.enumerate()} - {threading.current_thread()}

    def start(self) -> None:
        with _HOOKS_LOCK:
            self._is_running = True
            self._worklist = [(root, AccessPath(i), True) for i, root in enumerate(self._roots)]
            self._worklist.reverse()
            self._drain()

    def stop(self) -> None:
        """Restores each class that no other watcher has hooked."""
        with _HOOKS_LOCK:
            self._is_running = False
            for kind, (watchers, replaced) in list(_hooks.items()):
                watchers.discard(self)
                if not watchers:
                    del _hooks[kind]
                    for name, method in replaced.items():
                        members.put(kind, MemberKey(True, name), method)

    def peek(self, path: AccessPath) -> Any:
        """The value at a path, or MISSING."""
        value = self._roots[path.root] if isinstance(path.root, int) else path.root.value
        for key in path.keys:
            value = members.member(value, key)
        return value

    def guard_path(self, path: AccessPath) -> Any:
        """Like `peek`, but makes the guard check each member on the way, even in a closure."""
        if isinstance(path.root, int):
            value = self._roots[path.root]
        else:
            self._read_scope(value := path.root.value, ())
        for key in path.keys:
            if (watched := self.objects.get(id(value))) is None:
                return MISSING
            value = self._read(watched, key)
            watched.always_guarded.add(key)
            self._drain()
        return value

    def mutations(self) -> list[Mutation]:
        """The changes that matter: to anything from an argument, and elsewhere to tensors."""
        found = []
        for watched in list(self.objects.values()):
            if isinstance(watched.value, Tensor):  # Its dict of attributes is watched instead.
                continue
            before, after = watched.snapshot, members.members_of(watched.value)
            is_scope = isinstance(watched.path.root, ById) and not watched.path.keys
            for key in watched.reads if is_scope else before | after:
                old, new = before.get(key, MISSING), after.get(key, MISSING)
                if not members.are_equal(old, new) and (
                    watched.guards_value_of(key) or holds_a_tensor(old) or holds_a_tensor(new)
                ):
                    found.append(Mutation(watched, key, old, new))
        return found

    def changed_a_buffer(self) -> bool:
        return any(members.contents(key.value) != old for key, old in self.buffers.items())

    def _hook(self, kind: type) -> None:
        with _HOOKS_LOCK:
            replaced = {name: vars(kind).get(name, MISSING) for name in _HOOKED}
            watchers, _ = _hooks.setdefault(kind, (set(), replaced))
            if not watchers:
                for name in _HOOKED:
                    type.__setattr__(kind, name, _reporting(getattr(kind, name), watchers))
            watchers.add(self)

    def on_access(self, owner: Any, name: str) -> None:
        watched = self.objects.get(id(owner))
        if watched is None or threading.current_thread() in self._unrelated_threads:
            return
        with _HOOKS_LOCK:
            if self._is_visiting or not self._is_running:
                return
            if name in _EXPOSES_EVERYTHING:
                self._read_whole(watched)
            elif not members.is_dunder(name):
                self._read(watched, MemberKey(True, name))
            self._drain()

    def _read(self, watched: WatchedObject, key: MemberKey) -> Any:
        """Records a read. Returns the member as it was before the function could change it."""
        if key not in watched.reads:
            value = watched.snapshot.get(key, MISSING)
            if value is MISSING and key.is_attribute and type(watched.value) is not types.CellType:
                owner = watched.value if isinstance(watched.value, type) else type(watched.value)
                value = members.attribute(owner, key.name)
                value = MISSING if isinstance(value, types.MemberDescriptorType) else value
            watched.reads[key] = value
            if watched.has_method(key):
                self._visit_code(value)
            else:
                self._worklist.append((value, watched.path / key, watched.guards_value_of(key)))
        return watched.reads[key]

    def _read_whole(self, watched: WatchedObject) -> None:
        watched.is_read_whole = True
        for key in watched.snapshot:
            self._read(watched, key)

    def _read_scope(self, scope: Any, names: Collection[str]) -> list[Any]:
        """Reads from a closure's cell, a dict of globals, or a module or class in one of those."""
        watched = self._watch(scope, AccessPath(ById(scope)), False)
        keys = [MemberKey(not isinstance(scope, members.CONTAINERS), name) for name in names]
        is_cell = type(scope) is types.CellType
        return [self._read(watched, key) for key in keys if is_cell or key in watched.snapshot]

    def _watch(self, value: Any, path: AccessPath, from_argument: bool) -> WatchedObject:
        if (watched := self.objects.get(id(value))) is None:
            snapshot = {} if isinstance(value, Tensor) else members.members_of(value)
            watched = self.objects[id(value)] = WatchedObject(value, path, from_argument, snapshot)
        elif from_argument and not watched.from_argument:  # So is all that was read from it.
            watched.from_argument = True
            for key, read in watched.reads.items():
                if not watched.has_method(key):
                    self._worklist.append((read, watched.path / key, watched.guards_value_of(key)))
        return watched

    def _drain(self) -> None:
        """Uses a worklist, since objects may be nested deeper than Python can recurse."""
        self._is_visiting = True
        try:
            while self._worklist or self._must_match_names:
                if self._worklist:
                    self._visit(*self._worklist.pop())
                else:
                    self._must_match_names = False
                    self._watch_classes_of_instances()
                    self._read_names_in_code()
        finally:
            self._is_visiting = False

    def _visit(self, value: Any, path: AccessPath, from_argument: bool) -> None:
        kind, unguardable = type(value), ""
        if from_argument:
            self._visit_unkeyed(value, members.unkeyed_objects(value))
        if issubclass(kind, Tensor):
            if vars(value):
                self._worklist.append((vars(value), path / _DICT, from_argument))
                self._watch(value, path, from_argument).reads[_DICT] = vars(value)
        elif members.is_value(value):  # MISSING is one.
            return
        elif issubclass(kind, members.BUFFERS):
            if from_argument and getattr(value, "nbytes", 0) > _MAX_BYTES:
                unguardable = f"it reads an array of more than {_MAX_BYTES >> 20} MiB"
            elif from_argument and ById(value) not in self.buffers:
                self.buffers[ById(value)] = members.contents(value)
        elif kind is types.FunctionType:
            self._visit_code(value)
            # The attributes of the jitted function itself count as its closure.
            if from_argument and vars(value) and path != AccessPath(0):
                self._visit_unkeyed(value, [vars(value)])
        elif issubclass(kind, members.NAMESPACES):
            if from_argument:
                self._visit_namespace(value, path)
        elif members.hides_state(kind):
            unguardable = f"it reads a {kind.__name__}, whose state cannot be checked"
        elif issubclass(kind, members.CONTAINERS) and len(value) > _MAX_ITEMS:
            unguardable = f"it reads a {kind.__name__} of more than {_MAX_ITEMS:,} items"
        else:
            self._visit_instance(value, path, from_argument)
        if unguardable and from_argument:
            self.unguardable = unguardable

    def _visit_unkeyed(self, holder: Any, objects: list[Any]) -> None:
        """Watches objects that no path leads to. They become a root that the guard holds itself."""
        if objects and ById(holder) not in self._seen_holders:
            self._seen_holders.add(ById(holder))
            self._worklist.append((objects, AccessPath(ById(objects)), True))

    def _visit_instance(self, value: Any, path: AccessPath, from_argument: bool) -> None:
        kind, known = type(value), self.objects.get(id(value))
        is_newly_from_argument = from_argument and not (known and known.from_argument)
        watched, is_native = self._watch(value, path, from_argument), members.is_native(kind)
        if is_newly_from_argument and not is_native:
            self._instances.append(watched)
            self._must_match_names = True
        if known:
            return
        if is_native or issubclass(kind, members.CONTAINERS):
            self._read_whole(watched)
        if not is_native and self._is_running:
            self._hook(kind)
        for name in (*members.WRAPPED, "__call__"):  # Python reads these past the hooks.
            if (key := MemberKey(True, name)) in watched.snapshot:
                self._read(watched, key)
            elif (method := members.attribute(value, name)) is not MISSING:
                self._visit_code(method)

    def _visit_namespace(self, value: Any, path: AccessPath) -> None:
        """Public data counts as read even if the code does not name it, as with `getattr`."""
        if (watched := self._watch(value, path, True)) not in self._namespaces:
            self._namespaces[watched] = None
            self._must_match_names = True
            for name, member in definitions_in(value):
                is_code = callable(member) or is_descriptor(member)
                if name[0] != "_" and not is_code and not isinstance(member, types.ModuleType):
                    self._read(watched, MemberKey(True, name))

    def _visit_code(self, value: Any) -> None:
        """Reads a callable's closure and, if the user wrote it, its defaults and named globals."""
        for function in members.functions_in(value):
            if ById(function) in self._seen_functions:
                continue
            self._seen_functions.add(ById(function))
            cells = function.__closure__ or ()
            found = [x for cell in cells for x in self._read_scope(cell, ["cell_contents"])]
            if not members.is_user_code(function):
                continue
            names = dict.fromkeys(members.names_used_by(function.__code__))
            ordinary = {name for name in names if not members.is_dunder(name)}
            self._names_in_code |= ordinary
            if "getattr" in names or "hasattr" in names:
                self._probed_names |= ordinary
            self._must_match_names = True
            found += self._read_scope(function.__globals__, names)
            for defaults in filter(None, (function.__defaults__, function.__kwdefaults__)):
                self._worklist.append((defaults, AccessPath(ById(defaults)), False))
            for scope in found:
                if issubclass(type(scope), members.NAMESPACES):
                    self._read_scope(scope, names)

    def _watch_classes_of_instances(self) -> None:
        """Where the code names a class's data, as in `type(self).gain` or in a class method."""
        has_named_data: dict[type, bool] = {}
        for watched in self._instances.copy():
            if (kind := type(watched.value)) not in has_named_data:
                data = [name for name, member in definitions_in(kind) if not is_descriptor(member)]
                has_named_data[kind] = not self._names_in_code.isdisjoint(data)
                if "super" in self._names_in_code:
                    self._visit_unkeyed(kind, [*filter(definitions_in, kind.__mro__[1:])])
            if has_named_data[kind]:
                self._instances.remove(watched)
                watched.reads[_CLASS] = kind
                self._namespaces[self._watch(kind, watched.path / _CLASS, True)] = None

    def _read_names_in_code(self) -> None:
        for watched in self._namespaces:
            definitions = definitions_in(watched.value)
            for name in self._probed_names.difference(dict(definitions)):
                self._read(watched, MemberKey(True, name))
            for name, member in definitions:
                if name in self._names_in_code and hasattr(type(member), "__set__"):
                    self._visit_code(member)  # A slot or a property holds no data of the class.
                elif name in self._names_in_code:
                    self._read(watched, MemberKey(True, name))


def _reporting(method: Callable[..., Any], watchers: set[Watcher]) -> Callable[..., Any]:
    def hook(self: Any, name: str, *value: Any) -> Any:
        for watcher in watchers.copy():
            watcher.on_access(self, name)
        return method(self, name, *value)

    return hook
