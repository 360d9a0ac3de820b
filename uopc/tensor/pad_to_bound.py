"""Converts between a symbolic shape, which is padded to its bounds, and its concrete shape."""

from uopc.engine.transfer import buffer_with_capacity
from uopc.ir import dag
from uopc.ir.uop import Shape
from uopc.tensor.autograd.tape import GradNode, live_leaves, mode
from uopc.tensor.tensor import Tensor


def with_equal_shape(x: Tensor, shape: Shape) -> Tensor:
    """`x` with another `shape`, whose sizes have the same values as its own.

    The host copies the elements, since a kernel would have to be compiled for each concrete shape.
    """
    if (before := x.shape) == shape:
        return x
    node = x._read()[1]
    value = buffer_with_capacity(x._bits(), shape, x.dtype, x.device)
    result = Tensor._on(x.device, value, None, owns_buffer=True)
    if node is not None and not node.tracked:  # The tape is dropped, as by `realize`.
        result._set_grad_node(GradNode(live_leaves([node])))
    elif node is not None and mode.recording:
        shaped = dag.empty(shape, x.dtype)
        node = GradNode((node,), lambda grad, *_: [with_equal_shape(grad, before)], (), shaped)
        result._set_grad_node(node)
    return result
