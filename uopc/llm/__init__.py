"""Runs Hugging Face decoders.

`load` reads `config.json` into an `Architecture` and a `DecoderIR`, an editable list of each
layer's nodes. `program.py` binds those nodes to the checkpoint's weights and builds a `Program`
from the ops in `ops.py`. `Model` runs it whole, or token by token over a KV cache (`decoding.py`).
"""

from uopc.llm.config import ModelConfig
from uopc.llm.ir import DecoderIR
from uopc.llm.model import Model, load
from uopc.llm.tokenizer import Tokenizer
from uopc.llm.wiring import IRNode, Port

__all__ = ["DecoderIR", "IRNode", "Model", "ModelConfig", "Port", "Tokenizer", "load"]
