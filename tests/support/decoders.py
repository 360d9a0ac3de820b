"""Tiny checkpoints, and a Llama in NumPy to compare them with."""

import json

import numpy as np

from uopc import Tensor, nn

CONFIG = {
    "model_type": "llama", "num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24,
    "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 40, "rope_theta": 100,
    "max_position_embeddings": 1100, "rms_norm_eps": 1e-5,
}  # fmt: skip
_LAYER = {
    "input_layernorm": (16,), "post_attention_layernorm": (16,),
    "self_attn.q_proj": (16, 16), "self_attn.k_proj": (8, 16), "self_attn.v_proj": (8, 16),
    "self_attn.o_proj": (16, 16),
    "mlp.gate_proj": (24, 16), "mlp.up_proj": (24, 16), "mlp.down_proj": (16, 24),
}  # fmt: skip
_SHAPES = {"model.embed_tokens": (40, 16), "model.norm": (16,), "lm_head": (40, 16)}
_SHAPES |= {f"model.layers.{n}.{name}": shape for n in (0, 1) for name, shape in _LAYER.items()}
_generator = np.random.default_rng(0)
# Multiples of 1/32, which 16 bits hold exactly.
WEIGHTS = {
    f"{name}.weight": (_generator.integers(-20, 21, shape) / 32 + (len(shape) == 1)).astype("f4")
    for name, shape in _SHAPES.items()
}


def write(folder, weights=WEIGHTS, file="model.safetensors", **options):
    (folder / "config.json").write_text(json.dumps(CONFIG | options))
    nn.state.safe_save({name: Tensor(array) for name, array in weights.items()}, folder / file)
    return folder


def reference(ids, layers=(0, 1), swap=False, eps=1e-5, theta=100):
    """The logits after each of `ids`. `swap` exchanges the two inputs of SWIGLU."""

    def weight(name):
        return WEIGHTS[f"{name}.weight"].astype(np.float64)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight(name)

    def turned(x):
        angles = np.arange(len(ids))[:, None] * theta ** np.array([0, -0.5])
        pairs = (x[..., :2] + 1j * x[..., 2:]) * np.exp(1j * angles)
        return np.concatenate([pairs.real, pairs.imag], -1)

    x = weight("model.embed_tokens")[ids]
    for layer in (f"model.layers.{n}." for n in layers):
        y = norm(x, layer + "input_layernorm")
        q, k, v = (
            (y @ weight(f"{layer}self_attn.{n}_proj").T).reshape(len(ids), -1, 4).swapaxes(0, 1)
            for n in "qkv"
        )
        scores = np.tril(np.exp(turned(q) @ turned(k).repeat(2, 0).swapaxes(1, 2) / 2))
        mixed = scores / scores.sum(-1, keepdims=True) @ v.repeat(2, 0)
        x = x + mixed.swapaxes(0, 1).reshape(-1, 16) @ weight(layer + "self_attn.o_proj").T
        y = norm(x, layer + "post_attention_layernorm")
        gate, up = [y @ weight(f"{layer}mlp.{n}_proj").T for n in ("gate", "up")][:: 1 - 2 * swap]
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weight(layer + "mlp.down_proj").T
    return norm(x, "model.norm") @ weight("lm_head").T


def assert_greedy(prompt, tokens, **options):
    logits = reference([*prompt, *tokens[:-1]], **options)[len(prompt) - 1 :]
    np.testing.assert_allclose(logits[np.arange(len(tokens)), tokens], logits.max(1), atol=1e-3)
