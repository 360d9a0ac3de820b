"""Measures what uopc costs besides its kernels: calls, the import, warming up and memory."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.processes import ROOT, ROUNDS, Process, WorkerError, environment, time_in_turns
from bench.workloads import training


def show(what: str, ours: float, peer: str, theirs: float, unit: str) -> None:
    figures = f"{ours:8.2f} {unit:<2}   {peer:<8} {theirs:8.2f} {unit:<2} {ours / theirs:8.3f}"
    print(f"{what:<42} {figures}", flush=True)


def compare_tiny_sums(what: str, peer: str, jitted: bool) -> None:
    with Process("uopc") as ours, Process(peer) as theirs:
        for process in (ours, theirs):
            process.ask("prepare_tiny_sum", jitted)
        seconds = time_in_turns(ours, [theirs])
    show(what, seconds["uopc"] * 1e6, peer, seconds[peer] * 1e6, "us")


def import_seconds(package: str, bytecode_folder: str) -> float:
    script = f"from time import perf_counter as now; t = now(); import {package}; print(now() - t)"
    command = [sys.executable, "-X", f"pycache_prefix={bytecode_folder}", "-c", script]
    variables = environment() | {"PYTHONDONTWRITEBYTECODE": ""}
    return float(subprocess.check_output(command, cwd=ROOT, env=variables))


def compare_imports() -> None:
    """Both from bytecode, as after an installation. The first round writes it."""
    with tempfile.TemporaryDirectory() as folder:
        _, *rounds = [
            [import_seconds(package, folder) for package in ("uopc", "numpy")]
            for _ in range(1 + ROUNDS)
        ]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    show("import", ours * 1e3, "numpy", theirs * 1e3, "ms")


def warm_up(library: str, name: str, caches: Path) -> tuple[float, float]:
    """Seconds and megabytes, in a new process whose malloc gives pages back as usual."""
    variables = {"UOPC_CACHE": str(caches / "uopc"), "CACHEDB": str(caches / "tinygrad.db")}
    with Process(library, variables) as process:
        seconds, peak_bytes = process.ask("warm_up", name)
    return seconds, peak_bytes / 1e6


def compare_training(name: str) -> None:
    print(name, flush=True)
    peaks = {}
    with tempfile.TemporaryDirectory() as folder:
        for caches in ("cold", "warm"):
            ours, peaks[caches] = warm_up("uopc", name, Path(folder))
            theirs, _ = warm_up("tinygrad", name, Path(folder))
            show(f"  first three steps, {caches} caches", ours, "tinygrad", theirs, "s")
        _, torch_peak = warm_up("torch", name, Path(folder))
    for caches, peak in peaks.items():
        show(f"  peak memory over import, {caches} caches", peak, "torch", torch_peak, "MB")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.overhead", description=__doc__)
    parser.add_argument("prefixes", nargs="*", metavar="PREFIX", help="of the training workloads")
    prefixes = tuple(parser.parse_args().prefixes) or ""
    known = [workload.name for workload in training.WORKLOADS]
    if not (names := [name for name in known if name.startswith(prefixes)]):
        parser.error(f"no training workload matches: there are {', '.join(known)}")
    print(f"{'':<42} {'uopc':>8} {'':4} {'peer':<20} {'ratio':>8}")
    try:
        compare_tiny_sums("jitted a + b, 16 elements", "numpy", jitted=True)
        compare_tiny_sums("(a + b).realize(), 16 elements", "tinygrad", jitted=False)
        compare_imports()
        for name in names:
            compare_training(name)
    except WorkerError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
