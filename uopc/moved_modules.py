"""Lets the pickles of earlier releases load: they name modules that have since moved."""

import importlib
import sys
import types
from typing import Any

# A method such as `Tensor.relu` was pickled under the class of its family.
_FAMILIES = {
    "about": "About", "activation": "Activation", "arrange": "Arrange", "attention": "Attention",
    "backward": "Differentiable", "binary": "Binary", "cast": "Cast", "convolution": "Convolution",
    "create": "Create", "linalg": "Factorisations", "loss": "Loss", "move": "Move",
    "network": "Network", "operators": "Operators", "order": "Order", "products": "Products",
    "random": "Random", "reduce": "Reduce", "scatter": "Scatter", "state": "State",
    "unary": "Unary", "index": "Index",
}  # fmt: skip
_MOVED = {
    "uopc.engine.records": "uopc.engine.observe.records",
    "uopc.distributed.checkpoints": "uopc.distributed",
    "uopc.opt.actions": "uopc.tuning",
    "uopc.tensor.custom": "uopc.tensor",
    "uopc.tensor.basic": "uopc.tensor.ops.lifecycle",
} | {f"uopc.tensor.{module}": "uopc.tensor.tensor" for module in _FAMILIES}


class _MovedModule(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools that look through sys.modules must not import anything.
            raise AttributeError(name)
        if name in ("Basic", *_FAMILIES.values()):
            return importlib.import_module("uopc.tensor").Tensor
        return getattr(importlib.import_module(_MOVED[self.__name__]), name)


sys.modules.update({name: _MovedModule(name) for name in _MOVED})
