"""The object guard: a generated function that checks again all that a trace read from objects.

For a function that reads `.training` and `.weight` from an argument, its body is like this:

    v0 = roots[1]
    if not ((x := v0.training) is c4 or are_equal(x, c4)): return ".training has changed"
    if not (v0.weight is c5() is not None): return ".weight has changed"

It holds objects weakly, so a cached trace keeps no model alive. A tensor that it reaches must be
the very one that was traced, unless it has been *lifted* to an extra argument of the plan.
"""

import keyword
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from uopc.ir.uop import post_order
from uopc.tensor.jit import members
from uopc.tensor.jit.cache_key import tensor_key
from uopc.tensor.jit.members import MISSING, ById, MemberKey
from uopc.tensor.jit.trace import Trace
from uopc.tensor.jit.watcher import AccessPath, WatchedObject, Watcher
from uopc.tensor.size_guards import Bindings
from uopc.tensor.tensor import Tensor

# Takes a call's roots. Returns the lifted tensors and the owners of rebound ones, or why it fails.
ObjectGuard: TypeAlias = Callable[[Sequence[Any], Bindings], tuple[list[Tensor], list[Any]] | str]
_HELPERS = (tensor_key, members.are_equal, members.attribute, members.contents)
_TEMPLATE = """
def guard(roots, bindings):
    try:
        {body}
    except (AttributeError, LookupError, TypeError, ValueError):
        return "an attribute or an item that it read is gone"
"""


class ObjectGuardBuilder:
    def __init__(self, watcher: Watcher, trace: Trace, lifted: Sequence[Tensor]) -> None:
        self._watcher, self._bindings = watcher, trace.bindings
        self._input_ids, self._lifted_ids = {*map(id, trace.inputs)}, dict.fromkeys(map(id, lifted))
        self._needed = self._find_needed()
        self._lines: list[str] = []
        self._globals: dict[str, Any] = {helper.__name__: helper for helper in _HELPERS}
        self._locals: dict[int, str] = {}  # The variable that holds each object, by its id.
        self.fixed_tensors: dict[AccessPath, weakref.ref[Tensor]] = {}  # Checked by identity.
        for watched in watcher.objects.values():
            is_root = not watched.path.keys
            if is_root and watched in self._needed and id(watched.value) not in self._locals:
                self._check_root(watched)

    def build(self, owners: Sequence[WatchedObject]) -> ObjectGuard | None:
        """None if there is nothing to check."""
        if not self._lines:
            return None
        lifted = ", ".join(self._locals[tensor_id] for tensor_id in self._lifted_ids)
        found = ", ".join(self._locals[id(owner.value)] for owner in owners)
        body = "\n        ".join([*self._lines, f"return [{lifted}], [{found}]"])
        exec(compile(_TEMPLATE.format(body=body), "<jit guard>", "exec"), self._globals)
        guard: ObjectGuard = self._globals.pop("guard")
        return guard

    def _is_guarded(self, watched: WatchedObject, key: MemberKey) -> bool:
        """Whether the member matters in itself, and not only for what it leads to."""
        value = watched.reads[key]
        is_input = id(value) in self._input_ids
        if is_input or watched.guards_value_of(key) or key in watched.always_guarded:
            return True
        # A layer in the closure that has no bias now may be given one.
        is_absent = key.is_attribute and (value is None or value is MISSING)
        return is_absent and bool(watched.path.keys) and not watched.from_argument

    def _find_needed(self) -> set[WatchedObject]:
        """The objects that lead to something guarded."""
        holders: dict[int, list[WatchedObject]] = {}
        worklist = []
        for watched in self._watcher.objects.values():
            for value in watched.reads.values():
                holders.setdefault(id(value), []).append(watched)
            if watched.from_argument or any(self._is_guarded(watched, k) for k in watched.reads):
                worklist.append(watched)
        return set(post_order(worklist, lambda watched: holders.get(id(watched.value), ())))

    def _constant(self, value: Any) -> str:
        self._globals[name := f"c{len(self._globals)}"] = value
        return name

    def _local(self, value: Any, expression: str) -> str:
        name = self._locals[id(value)] = f"v{len(self._locals)}"
        self._lines.append(f"{name} = {expression}")
        return name

    def _require(self, condition: str, path: AccessPath) -> None:
        reason = f"{str(path) or 'something that it read'} has changed"
        self._lines.append(f"if not ({condition}): return {reason!r}")

    def _check_root(self, root: WatchedObject) -> None:
        source = root.path.root
        expression = f"roots[{source}]" if isinstance(source, int) else self._constant(root.value)
        self._local(root.value, expression)
        worklist = [root]
        while worklist:
            if (watched := worklist.pop()).is_read_whole:
                self._check_keys(watched)
            for key, value in watched.reads.items():
                is_needed = self._watcher.objects.get(id(value)) in self._needed
                if is_needed and id(value) not in self._locals:
                    worklist.append(self._watcher.objects[id(value)])
                if is_needed or self._is_guarded(watched, key):
                    self._check_member(watched, key, is_needed)

    def _check_keys(self, watched: WatchedObject) -> None:
        name, value = self._locals[id(watched.value)], watched.value
        items = [key.name for key in watched.snapshot if not key.is_attribute]
        if isinstance(value, members.SEQUENCES):
            self._require(f"len({name}) == {len(items)}", watched.path)
        elif isinstance(value, members.MAPPINGS):
            self._require(f"list({name}) == {self._constant(items)}", watched.path)
        # A bound method has no `__dict__` of its own, but shows that of its function.
        if watched.from_argument and type(value).__dictoffset__:
            own = {key.name for key in watched.snapshot if key.is_attribute} & vars(value).keys()
            self._require(f"vars({name}).keys() == {self._constant(own)}", watched.path)

    def _access(self, watched: WatchedObject, key: MemberKey) -> str:
        """The fastest expression that reads the member without running any of the user's code."""
        owner, kind = self._locals[id(watched.value)], type(watched.value)
        if not key.is_attribute:
            is_overridden = issubclass(kind, dict) and not members.is_native(kind)
            name = self._constant(key.name)
            return f"dict.__getitem__({owner}, {name})" if is_overridden else f"{owner}[{name}]"
        is_plain = key in watched.snapshot and not hasattr(kind, key.name)
        is_slot = isinstance(members.attribute(kind, key.name), types.MemberDescriptorType)
        if is_slot or key.name in (*members.NATIVE_MEMBERS.get(kind, ()), "__dict__", "__class__"):
            is_plain = watched.reads[key] is not MISSING
        is_identifier = key.name.isidentifier() and not keyword.iskeyword(key.name)
        if is_plain and is_identifier and not issubclass(kind, type):
            return f"{owner}.{key.name}"
        return f"attribute({owner}, {key.name!r})"

    def _check_member(self, watched: WatchedObject, key: MemberKey, is_needed: bool) -> None:
        value, access = watched.reads[key], self._access(watched, key)
        path, has_weakrefs = watched.path / key, bool(type(value).__weakrefoffset__)
        if id(value) in self._locals:
            self._require(f"{access} is {self._locals[id(value)]}", path)
        elif id(value) in self._lifted_ids:
            expected = self._constant(tensor_key(value, self._bindings))
            self._require(f"tensor_key({self._local(value, access)}, bindings) == {expected}", path)
        elif (contents := self._watcher.buffers.get(ById(value))) is not None:
            self._require(f"contents({access}) == {self._constant(contents)}", path)
        elif is_needed:  # Its own members are checked next.
            name = self._local(value, access)
            may_be_replaced = isinstance(value, (*members.CONTAINERS, types.MethodType)) or (
                key in watched.always_guarded and not isinstance(value, Tensor)
            )
            if may_be_replaced or not has_weakrefs:
                self._require(f"type({name}) is {self._constant(type(value))}", path)
            else:
                self._require(f"{name} is {self._constant(weakref.ref(value))}()", path)
        elif members.is_value(value) or not has_weakrefs:
            expected = self._constant(value)
            self._require(f"(x := {access}) is {expected} or are_equal(x, {expected})", path)
        else:
            self._require(f"{access} is {self._constant(weakref.ref(value))}() is not None", path)
        if isinstance(value, Tensor) and id(value) not in self._lifted_ids:
            self.fixed_tensors[path] = weakref.ref(value)
