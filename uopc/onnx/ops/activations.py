"""The activations that recurrent layers and onnxruntime's fused products name in an attribute."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from uopc.tensor import Tensor


class Activation(NamedTuple):
    function: Callable[..., Tensor]
    defaults: tuple[float, ...] = ()  # One for each number that it takes after the tensor.


IN_RECURRENT_LAYERS: Mapping[str, Activation] = {
    "Affine": Activation(lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "Elu": Activation(Tensor.elu, (1.0,)),
    "HardSigmoid": Activation(Tensor.hardsigmoid, (0.2, 0.5)),
    "LeakyRelu": Activation(Tensor.leaky_relu, (0.01,)),
    "Relu": Activation(Tensor.relu),
    "ScaledTanh": Activation(lambda x, alpha, beta: (x * beta).tanh() * alpha, (1.0, 1.0)),
    "Sigmoid": Activation(Tensor.sigmoid),
    "Softplus": Activation(Tensor.softplus),
    "Softsign": Activation(Tensor.softsign),
    "Tanh": Activation(Tensor.tanh),
    "ThresholdedRelu": Activation(lambda x, alpha: (x > alpha).where(x, 0), (1.0,)),
}
IN_FUSED_PRODUCTS: Mapping[str, Activation] = {
    **IN_RECURRENT_LAYERS,
    "": Activation(lambda x: x),
    "Clip": Activation(Tensor.clamp, (-float("inf"), float("inf"))),
    "Selu": Activation(lambda x, alpha, gamma: x.elu(alpha) * gamma, (1.6732632, 1.050701)),
}
