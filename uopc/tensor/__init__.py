"""Tensors: their operations, their gradients, and `jit`."""

from uopc.tensor.autograd.tape import no_grad
from uopc.tensor.custom_gradient import custom_gradient
from uopc.tensor.tensor import Tensor

__all__ = ["Tensor", "custom_gradient", "no_grad"]
