"""Layers. Each is a plain object whose tensors are its state, and is called like a function."""

from uopc.nn import datasets, optim, state
from uopc.nn.layers import (
    Conv1d,
    Conv2d,
    ConvTranspose1d,
    ConvTranspose2d,
    Embedding,
    GRUCell,
    Linear,
    LSTMCell,
)
from uopc.nn.norms import (
    BatchNorm,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    LayerNorm2d,
    RMSNorm,
)
from uopc.nn.recurrent import GRU, LSTM
from uopc.nn.transformer import MultiHeadAttention, TransformerBlock

__all__ = [
    "GRU",
    "LSTM",
    "BatchNorm",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "Embedding",
    "GRUCell",
    "GroupNorm",
    "InstanceNorm",
    "LSTMCell",
    "LayerNorm",
    "LayerNorm2d",
    "Linear",
    "MultiHeadAttention",
    "RMSNorm",
    "TransformerBlock",
    "datasets",
    "optim",
    "state",
]
