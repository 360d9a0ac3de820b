"""Reverse-mode differentiation. `Core` is built on it, so it knows tensors only as `Any`."""

from uopc.tensor.autograd.tape import no_grad, recording  # noqa: F401 (old pickles look here)
