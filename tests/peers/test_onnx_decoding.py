"""Exported decoders, token by token against onnxruntime."""

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import load, numpy_helper, parser, save
from onnxruntime.transformers.float16 import convert_float_to_float16
from transformers import AutoConfig, AutoModelForCausalLM

from bench.onnx_decode import export, peer_tokens
from uopc import GlobalCounters, onnx

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)
SIZES = {
    "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 97,
    "max_position_embeddings": 64, "initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2,
    "pad_token_id": 0, "intermediate_size": 48,
}  # fmt: skip


def compare(model, counts, padding, heads_and_depth):
    """`padding` has the places in the mask that are 0."""
    peer, decoder = onnxruntime.InferenceSession(model), onnx.Decoder(model, 32)
    names = [each.name for each in peer.get_inputs()]
    heads, depth = heads_and_depth
    past = {name: np.zeros((2, heads, 0, depth), "f") for name in names if name.startswith("past")}
    random, whole = np.random.default_rng(0), np.ones((2, sum(counts)), np.int64)
    whole[padding] = 0
    compiled = []
    for count, total in zip(counts, np.cumsum(counts), strict=True):
        mask = whole[:, :total]
        feeds = {"input_ids": random.integers(0, 97, (2, count)), "attention_mask": mask}
        places = {"position_ids": np.maximum(mask.cumsum(1)[:, -count:] - 1, 0)}
        wanted, *presents = peer.run(
            None, feeds | past | places if "position_ids" in names else feeds | past
        )
        past, is_token = dict(zip(past, presents, strict=True)), mask[:, -count:] > 0
        np.testing.assert_allclose(
            decoder.run(None, feeds)[0][is_token], wanted[is_token], 1e-4, 1e-4
        )
        compiled.append(GlobalCounters.compile_count)
    assert decoder.declined == {}
    assert compiled[1] == compiled[-1]
    return peer, decoder


@pytest.mark.parametrize(
    ("kind", "attention", "positions", "heads"),
    [("llama", "sdpa", True, 2), ("llama", "eager", False, 2), ("gpt2", "sdpa", False, 4)],
)
def test_exports_from_pytorch(tmp_path, kind, attention, positions, heads):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES, num_key_value_heads=heads)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    export(model, path := str(tmp_path / "model.onnx"), positions)
    peer, decoder = compare(path, (5, 1, 1, 3, 1), np.s_[1, :2], (heads, 8))
    if positions:
        assert list(decoder.generate([5, 9, 2], 20)) == list(peer_tokens(peer, [5, 9, 2], 20))


@pytest.mark.parametrize("exporter", ["PyTorch", "onnxruntime's converter"])
def test_float16_with_large_activations(tmp_path, exporter):
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", **SIZES, num_key_value_heads=2)
    model, path = AutoModelForCausalLM.from_config(config), str(tmp_path / "model.onnx")
    model.model.embed_tokens.weight.data[:, 5] = 300  # Its square overflows float16.
    model.model.embed_tokens.weight.data *= 4
    export(model.half() if exporter == "PyTorch" else model, path)
    if exporter != "PyTorch":
        save(convert_float_to_float16(load(path)), path)
    peer, decoder = onnxruntime.InferenceSession(path), onnx.Decoder(path, 32)
    ids = np.array([[5, 9, 2]])
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "position_ids": np.arange(3)[None]}
    past = {x.name: np.zeros((1, 2, 0, 8), "e") for x in peer.get_inputs() if x.name not in feeds}
    (wanted,) = peer.run(["logits"], feeds | past)
    assert wanted.std() > 0.1
    np.testing.assert_allclose(decoder.run(None, feeds)[0], wanted, 5e-3, 5e-3, strict=True)
    assert decoder.declined == {}


FUSED = {
    "GroupQueryAttention": """
        count = ReduceSum(attention_mask, one)
        last = Sub(count, one)
        lengths = Cast<to=6>(last)
        sizes = Shape(attention_mask)
        size = Gather(sizes, second)
        total = Cast<to=6>(size)
        y, present_k, present_v = com.microsoft.GroupQueryAttention<
            num_heads=2, kv_num_heads=2, do_rotary=1, local_window_size=5
        >(x, k, v, past_k, past_v, lengths, total, cos, sin)
    """,
    "MultiHeadAttention": """
        flags = Cast<to=6>(attention_mask)
        y, present_k, present_v = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(
            x, k, v, "", flags, "", past_k, past_v
        )
    """,
}


@pytest.mark.parametrize("op", FUSED)
def test_fused_attention_with_packed_weights(op):
    model = parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        decoder (
            int64[b, t] input_ids, int64[b, n] attention_mask,
            float[b, 2, p, 16] past_k, float[b, 2, p, 16] past_v
        ) => (float[b, t, 32] logits, float[b, 2, n, 16] present_k, float[b, 2, n, 16] present_v)
        {{
            e = com.microsoft.GatherBlockQuantized<block_size=16>(table, input_ids, steps)
            x = Add(e, gamma)
            k = com.microsoft.MatMulNBits<K=32, N=32, bits=4, block_size=16>(x, codes, scales)
            v = Tanh(k)
            {FUSED[op]}
            logits = com.microsoft.SkipSimplifiedLayerNormalization(y, x, gamma)
        }}
    """)
    random = np.random.default_rng(1)
    shapes = {"steps": (97, 2), "scales": (32, 2), "gamma": 32, "cos": (32, 8), "sin": (32, 8)}
    constants = {name: random.normal(size=shape).astype("f") / 3 for name, shape in shapes.items()}
    constants |= {"codes": random.integers(0, 256, (32, 2, 8), np.uint8), "one": [1], "second": 1}
    constants["table"] = random.integers(0, 256, (97, 16), np.uint8)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    compare(model.SerializeToString(), (5, 1, 1, 1, 1), np.s_[1, 3:5], (2, 16))
