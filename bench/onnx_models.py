"""Times real ONNX models beside onnxruntime: `python -m bench.onnx_models [NAME ...]`."""

import argparse
import statistics
import time

import numpy as np
import onnxruntime

from tests.peers import exports
from uopc import onnx

MODELS = {
    "minilm": exports.minilm,
    "minilm-int8": lambda: exports.minilm("model_quantized"),
    "resnet18": exports.resnet18,
    "piper": exports.piper,
}
SENTENCES = {f"{b} x {n} tokens": (b, n) for b in (1, 8) for n in (16, 128)}
PAUSE = 0.06  # For the other library's threads to stop spinning.


def inputs_for(name):
    if name == "resnet18":
        return {f"batch {batch}": [exports.pictures(batch)] for batch in (1, 8)}
    if name == "piper":
        return {"101 phonemes": [exports.phonemes(101)]}
    fixed = {label: [exports.sentences(*sizes)] for label, sizes in SENTENCES.items()}
    return fixed | {"50 lengths in turn": [exports.sentences(1, n) for n in range(5, 55)]}


def seconds_per_run(session, feeds, span):
    time.sleep(PAUSE)
    session.run(None, feeds[0])
    times, end = [], time.perf_counter() + span
    while (began := time.perf_counter()) < end:
        for feed in feeds:
            session.run(None, feed)
        times.append((time.perf_counter() - began) / len(feeds))
    return statistics.median(times)


def compare(model, feeds, turns, span):
    """Both libraries get a new session, and are then timed in turn."""
    began = time.perf_counter()
    ours = onnx.InferenceSession(model)
    ours.run(None, feeds[0])
    first = time.perf_counter() - began
    theirs = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    error = max(np.abs(ours.run(None, f)[0] - theirs.run(None, f)[0]).max() for f in feeds)
    pairs = [[seconds_per_run(s, feeds, span) for s in (ours, theirs)] for _ in range(turns)]
    own, other = (statistics.median(times) * 1e3 for times in zip(*pairs, strict=True))
    speedup = statistics.median(b / a for a, b in pairs)
    return f"{own:.2f} | {other:.2f} | {speedup:.2f} | {error:.0e} | {first:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--span", type=float, default=0.15, help="the seconds of one turn")
    arguments = parser.parse_args()
    print("| Model | Input | uopc, ms | onnxruntime, ms | Speed-up | Difference | First run, s |")
    print("|---" * 7 + "|")
    for name in arguments.names or MODELS:
        model = MODELS[name]()
        for label, feeds in inputs_for(name).items():
            row = compare(model, feeds, arguments.turns, arguments.span)
            print(f"| {name} | {label} | {row} |", flush=True)


if __name__ == "__main__":
    main()
