"""An operation with several results, whose rule needs all their gradients at once.

On the tape it is one joint node, and for each result a selector node that feeds the joint one.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from uopc.tensor.autograd.tape import GradNode, ValueAndNode, mode

T = TypeVar("T", bound=Any)


class _Gradients:
    """The gradients of some of the results, by index. `propagate` treats it as one tensor."""

    def __init__(self, parts: dict[int, Any]) -> None:
        self.parts = parts
        first = next(iter(parts.values()))
        self.device, self._wrap = first.device, first._wrap

    def _to(self, device: str) -> _Gradients:
        return _Gradients({index: part._to(device) for index, part in self.parts.items()})

    def __add__(self, other: _Gradients) -> _Gradients:
        sums = {i: part + other.parts[i] for i, part in self.parts.items() if i in other.parts}
        return _Gradients(other.parts | self.parts | sums)


def record_multi_output(
    results: Sequence[T], inputs: Sequence[ValueAndNode], rule: Callable[..., Any]
) -> list[T]:
    """Copies of `results`, recorded on the tape as one operation on `inputs`.

    `rule(grads, results, *inputs)` gives each input's gradient. A result that no gradient reaches
    has None in `grads`.
    """
    values = [result._read()[0] for result in results]
    copies = [result._wrap(value) for result, value in zip(results, values, strict=True)]
    saved, parents = zip(*inputs, strict=True)
    if not (mode.recording and any(parents)):
        return copies
    selectors: weakref.WeakValueDictionary[int, GradNode] = weakref.WeakValueDictionary()

    def selector(joint: GradNode, index: int) -> GradNode | None:
        if not values[index].dtype.is_float:
            return None
        node = GradNode((joint,), lambda grad, _: [_Gradients({index: grad})], (), values[index])
        return selectors.setdefault(index, node)

    def joint_rule(grads: _Gradients, first: Any, *tensors: Any) -> Any:
        outputs = [first._wrap(x, selector(first._node, index)) for index, x in enumerate(values)]
        return rule([grads.parts.get(index) for index in range(len(values))], outputs, *tensors)

    joint = GradNode(parents, joint_rule, saved, values[0])
    for index, copy in enumerate(copies):
        copy._set_grad_node(selector(joint, index))
    return copies
