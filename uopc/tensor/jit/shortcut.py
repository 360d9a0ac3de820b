"""A brief call that keeps coming, with its guards and its launch in generated code.

The builtin checks that a call is like the one that it was made from. It then puts the new addresses
into that call's table, launches, and builds the results as copies of that call's objects. Whatever
differs, it returns None, and Python takes the call. It runs with `LOCK` and the GIL held, so it can
use the same temporaries each time.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from uopc import dtype, settings
from uopc.engine import storage
from uopc.engine.builtin import BuiltinBuilder, Memory, PreparedRun
from uopc.engine.counters import GlobalCounters
from uopc.engine.locks import CLAIMS
from uopc.engine.observe.recorder import RECORDERS
from uopc.engine.storage import MutationEpoch, Storage, Version
from uopc.ir.uop import UOp
from uopc.tensor.autograd.tape import GradNode, live_leaves, mode
from uopc.tensor.jit.compiled_call import Replay
from uopc.tensor.size_guards import Bindings
from uopc.tensor.tensor import Tensor

_MAX_TEMPORARY_BYTES, _MAX_SPARE_BYTES = 1 << 20, 1 << 16


class _Argument(NamedTuple):
    tensor: str  # Each is a register.
    node: str
    address: str


def make_shortcut(
    replay: Replay, arguments: Sequence[Tensor], result: Any
) -> Callable[[tuple[Any, ...]], Any] | None:
    """From a replay that has just given `result`. It takes a pair: the function, and its `args`."""
    compiled, table = replay.compiled, replay.table
    bound, results = compiled.plan, result if type(result) is tuple else (result,)
    assert bound is not None
    temporaries = [table.arena, *table.allocated.values()]
    if sum(memory.nbytes for memory in temporaries if memory) > _MAX_TEMPORARY_BYTES:
        return None
    if not all(map(_is_plain, (*arguments, *results))) or not _has_the_gil():
        return None
    if compiled.guard.implicit_indices.start != len(arguments):  # It found more in an object.
        return None
    code = BuiltinBuilder()
    _check_the_context(code, replay)
    function, args = code.item(code.argument, 0), code.item(code.argument, 1)
    code.require(code.has_length(args, len(arguments)))
    given = [_checked(code, code.item(args, n), x) for n, x in enumerate(arguments)]
    if (object_guard := replay.object_guard) is not None:
        roots = code.new_tuple(function)
        code.require(
            code.has_type(code.call(object_guard, roots, code.constant(Bindings())), tuple)
        )

    executable = bound.plan.executable
    run: PreparedRun = executable.launch_list.prepared(table)  # type: ignore[attr-defined]
    request, memories = code.address(run.request), []
    for slot, node in enumerate(bound.signature.buffers):
        if (index := replay.argument_of.get(node)) is not None:
            code.store_word(request, run.first_slot + slot, given[index].address)
    for slot, tensor in enumerate(results, bound.first_result_slot):
        memories.append(memory := _new_memory(code, tensor._storage.memory.nbytes))
        code.store_word(request, run.first_slot + slot, _address_of(code, memory))
    fired = code.let(f"call i64 {code.address(run.function)}(ptr {request})")
    code.require(code.let(f"icmp slt i64 {fired}, 0"))  # Python runs it again, to raise the error.
    names = "kernel_count", "global_ops", "global_mem"
    for name, amount in zip(names, executable.work(table), strict=True):
        code.add_to_attribute(GlobalCounters, name, amount)

    made = [
        _new_tensor(code, like, memory, _tape_of(code, replay, number, given))
        for number, (like, memory) in enumerate(zip(results, memories, strict=True))
    ]
    returned = code.new_tuple(*made) if type(result) is tuple else made[0]
    closure = getattr(replay.inputs, "closure", None)  # It ends the epoch when a tensor dies.
    return code.finish(returned, run, executable, temporaries, bound.hoisted.memory, closure)


def _has_the_gil() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def _is_plain(x: object) -> bool:
    """Whether it is a tensor in memory of its own, whose shape is fixed."""
    if type(x) is not Tensor or x._view is not None or vars(x) or type(x._storage) is not Storage:
        return False
    value = x._storage.value
    return x.device == "CPU" and value is x._storage.buffer and value.inputs is value.src


def _check_the_context(code: BuiltinBuilder, replay: Replay) -> None:
    def require_same(owner: object, name: str) -> None:
        code.require(
            code.is_(
                code.attribute(code.constant(owner), name), code.constant(getattr(owner, name))
            )
        )

    code.require(
        code.equals(code.attribute(code.constant(settings.local), "now"), settings.current())
    )
    require_same(mode, "recording")
    require_same(dtype.dtypes, "default_float")
    require_same(dtype.dtypes, "default_int")
    require_same(dtype.pinned, "to_32_bits")
    if replay.has_a_closure:
        require_same(MutationEpoch, "current")
    code.require(code.is_empty(code.attribute(code.constant(storage.this_thread), "pending")))
    for others in RECORDERS, CLAIMS:
        code.require(code.is_empty(code.constant(others)))


def _checked(code: BuiltinBuilder, tensor: str, like: Tensor) -> _Argument:
    """Requires it to be plain, and to have the cache key of `like`."""

    def same(owner: str, template: object, name: str) -> str:
        return code.is_(
            code.slot(owner, type(template), name), code.constant(getattr(template, name))
        )

    code.require(code.has_type(tensor, Tensor))
    code.require(same(tensor, like, "_view"))
    code.require(same(tensor, like, "_requires_grad"))
    code.require(code.is_empty(code.own_dict(tensor)))
    node = code.slot(tensor, Tensor, "_node")
    if like._node is None:
        code.require(code.is_(node, code.none))
    else:
        code.require(code.has_type(node, GradNode))
        code.require(same(node, like._node, "tracked"))
    code.require(code.has_type(owner := code.slot(tensor, Tensor, "_storage"), Storage))
    value = code.slot(owner, Storage, "value")
    code.require(code.is_(value, code.slot(owner, Storage, "buffer")))
    code.require(same(value, like._storage.value, "dtype"))
    code.require(code.equals(code.slot(value, UOp, "shape"), like.shape))
    memory = code.slot(code.slot(value, UOp, "arg"), Version, "memory")
    code.require(code.has_type(memory, Memory))  # So it is on the CPU.
    return _Argument(tensor, node, _address_of(code, memory))


def _new_memory(code: BuiltinBuilder, nbytes: int, spares: int = 2) -> str:
    """Allocating runs Python, so a block of the builtin's own serves if no tensor still has it."""
    if not spares or nbytes > _MAX_SPARE_BYTES:
        return code.call(Memory, code.constant(nbytes))
    spare = code.constant(Memory(nbytes))
    is_free = code.equals(code.call(sys.getrefcount, spare), 1)
    return code.choose(is_free, lambda: spare, lambda: _new_memory(code, nbytes, spares - 1))


def _address_of(code: BuiltinBuilder, memory: str) -> str:
    return code.integer(code.slot(memory, Memory, "address"))


def _tape_of(code: BuiltinBuilder, replay: Replay, number: int, given: Sequence[_Argument]) -> str:
    """The parents of a result's dropped node, as `CallVjp.node_after_call` finds them."""
    reached, in_closure = replay.leaves_of(number)
    nodes, is_leaf = [], "true"
    for tensor, node, _ in map(given.__getitem__, reached):
        owner = code.slot(node, GradNode, "owner")
        dereferenced = functools.partial(code.call_register, owner)
        held = code.choose(code.is_(owner, code.none), lambda: code.none, dereferenced)
        for condition in (
            code.is_(held, tensor),
            code.is_empty(code.slot(node, GradNode, "parents")),
        ):
            is_leaf = code.let(f"and i1 {is_leaf}, {condition}")
        nodes.append(node)
    parents = code.new_tuple(*nodes, *map(code.constant, in_closure))
    return code.choose(is_leaf, lambda: parents, lambda: code.call(live_leaves, parents))


def _new_tensor(code: BuiltinBuilder, like: Tensor, memory: str, parents: str) -> str:
    template, tensor = like._storage, code.new(Tensor)
    value = code.copy(template.value, arg=code.copy(template.value.arg, memory=memory))
    changes = {"_storage": code.copy(template, value=value, buffer=value)}
    if like._node is not None:
        owner = code.weak_reference(tensor)
        changes["_node"] = code.copy(like._node, parents=parents, owner=owner)
    return code.fill(tensor, like, changes)
