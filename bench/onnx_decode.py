"""Greedy decoding of an exported language model, side by side with onnxruntime.

python -m bench.onnx_decode model.onnx [--export HuggingFaceTB/SmolLM2-135M-Instruct]
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnxruntime

from uopc import GlobalCounters, onnx


def export(model: Any, path: str, positions: bool = True, **options: Any) -> None:
    """Writes a causal model of `transformers` with its past and present, named as by Optimum."""
    import torch
    from transformers import DynamicCache

    class WithPast(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, ids: Any, mask: Any, places: Any, past: list[Any]) -> tuple[Any, ...]:
            cache = DynamicCache(config=model.config)
            for layer in range(len(past) // 2):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            logits = self.model(
                ids, attention_mask=mask, position_ids=places, past_key_values=cache
            ).logits
            return logits, *[x for kept in cache.layers for x in (kept.keys, kept.values)]

    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    depth = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    parts = [f"{n}.{kind}" for n in range(config.num_hidden_layers) for kind in ("key", "value")]
    ids, mask = (torch.ones(2, length, dtype=torch.long) for length in (3, 8))
    places = torch.arange(5, 8).repeat(2, 1) if positions else None
    inputs = {"input_ids": {0: "batch", 1: "tokens"}, "attention_mask": {0: "batch", 1: "total"}}
    inputs |= {"position_ids": inputs["input_ids"]} if positions else {}
    inputs |= {f"past_key_values.{part}": {0: "batch", 2: "past"} for part in parts}
    outputs = {"logits": inputs["input_ids"]}
    outputs |= {f"present.{part}": {0: "batch", 2: "total"} for part in parts}
    example = ids, mask, places, [torch.zeros(2, heads, 5, depth).to(model.dtype) for _ in parts]
    with torch.no_grad():
        torch.onnx.export(
            WithPast().eval(), example, path, input_names=[*inputs], output_names=[*outputs],
            dynamic_axes=inputs | outputs, **{"dynamo": False, "opset_version": 17, **options},
        )  # fmt: skip


def peer_tokens(session: Any, prompt: list[int], count: int) -> Iterator[int]:
    """The past stays in onnxruntime's own values, so that only its Concat copies it."""
    inputs = {each.name: each.shape for each in session.get_inputs()}
    dtype = "e" if session.get_inputs()[-1].type == "tensor(float16)" else "f"
    past = {
        name: onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros((1, shape[1], 0, shape[3]), dtype))
        for name, shape in inputs.items()
        if name.startswith("past")
    }
    ids = np.array([prompt])
    for total in range(len(prompt), len(prompt) + count):
        arrays = {
            "input_ids": ids,
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(total - ids.size, total)[None],
        }
        feeds = {
            n: onnxruntime.OrtValue.ortvalue_from_numpy(x) for n, x in arrays.items() if n in inputs
        }
        logits, *present = session.run_with_ort_values(None, feeds | past)
        past, ids = dict(zip(past, present, strict=True)), logits.numpy()[:, -1:].argmax(-1)
        yield int(ids.item())


def timed(tokens: Iterator[int]) -> tuple[list[int], list[float]]:
    """The tokens, and the seconds of each."""
    time.sleep(0.1)  # The other's threads stop spinning.
    rows, start = [], time.perf_counter()
    for token in tokens:
        rows.append((token, time.perf_counter() - start))
        start = time.perf_counter()
    return [r[0] for r in rows], [r[1] for r in rows]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--export", metavar="NAME", help="write this model of the hub, and stop")
    parser.add_argument("--prompt", type=int, default=32, help="its number of tokens")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.export:
        from transformers import AutoModelForCausalLM

        export(AutoModelForCausalLM.from_pretrained(args.export, dtype="float32"), args.path)
        return 0
    peer = onnxruntime.InferenceSession(args.path)
    decoder = onnx.Decoder(args.path, max(2048, args.prompt + args.tokens))
    prompt = np.random.default_rng(0).integers(100, 5000, args.prompt).tolist()
    seconds, compiled = timed(decoder.generate(prompt, 2))[1], GlobalCounters.compile_count
    print(f"the first two tokens, with tracing and compiling: {sum(seconds):.1f} s")
    runs: dict[str, list[Any]] = {"onnxruntime": [], "uopc": []}
    for _ in range(args.rounds):
        runs["onnxruntime"].append(timed(peer_tokens(peer, prompt, args.tokens)))
        runs["uopc"].append(timed(decoder.generate(prompt, args.tokens)))
    for name, rounds in runs.items():
        first = statistics.median(seconds[0] for _, seconds in rounds)
        later = statistics.median(each for _, seconds in rounds for each in seconds[1:])
        print(f"{name:12} prompt {first * 1e3:6.1f} ms, token {later * 1e3:5.2f} ms")
    are_same = len({tuple(tokens) for rounds in runs.values() for tokens, _ in rounds}) == 1
    late = GlobalCounters.compile_count - compiled
    print(f"same tokens: {are_same}; compiled later: {late}; declined: {decoder.declined}")
    return int(not are_same or late > 0)


if __name__ == "__main__":
    sys.exit(main())
