"""Installs uopc in clean environments, from a wheel and from a git URL, and uses it there.

python tests/release/installs.py [wheel | git]

The wheel is built from the working tree, and the git URL gives the last commit.
"""

import argparse
import os
import platform
import random
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ASSETS = ["uopc/py.typed", "uopc/viz/drawings.css", "uopc/viz/report.css", "uopc/viz/report.js"]
ASSETS += ["uopc/runtime/cpu/launch.ll", "uopc/runtime/cpu/thread_pool.ll"]
# What must fail without an extra: a line of Python, a command, and variables for both.
WITHOUT = {
    "onnx": ("from uopc import onnx", ["uopc", "run", "model.onnx"], {}),
    "llm": ("from uopc import llm; llm.load('a/b')", ["uopc", "generate", "a/b", "Hello"], {}),
    "mpi": (
        "from uopc import distributed; distributed.rank()",
        ["python", "train.py", "--data", ".", "--steps", "1"],
        {"PMI_RANK": "0", "PMI_SIZE": "2"},
    ),
    "cuda": (
        "import uopc; uopc.Tensor([1.0]).exp().item()", ["uopc", "doctor"], {"DEV": "CUDA"},
    ),
}  # fmt: skip
REPORT = """
import uopc
with uopc.profile() as p:
    uopc.Tensor([1.0]).exp().item()
p.save_html("report.html")
assert "site-packages" in uopc.__file__, uopc.__file__
"""


class Environment:
    """A new virtual environment, with a working folder and a cache of its own."""

    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "venv" / "bin"
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "UOPC_"))}
        self.variables = kept | {"UOPC_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}

    def pip(self, *words):
        pip = [self.bin / "python", "-m", "pip"]
        quiet = ["--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, *words, *quiet], cwd=self.folder, check=True)

    def expect(self, text, program, *words, fails=False, **variables):
        done = subprocess.run(
            [self.bin / program, *words], cwd=self.folder, env=self.variables | variables,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300,
        )  # fmt: skip
        if bool(done.returncode) != fails or text not in done.stdout:
            wanted = f"expected {'failure' if fails else 'success'} and {text!r}"
            sys.exit(f"{program} {words}: {wanted}, got status {done.returncode}:\n{done.stdout}")
        return done.stdout


def install_wheel(environment):
    """A copy is built, so that nothing stale gets into the wheel and nothing is left behind."""
    source = environment.folder / "source"
    shutil.copytree(ROOT / "uopc", source / "uopc", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    environment.pip("wheel", "--no-deps", source)
    (wheel,) = environment.folder.glob("uopc-*-py3-none-any.whl")
    files = {p.relative_to(source).as_posix() for p in (source / "uopc").rglob("*") if p.is_file()}
    if missing := {*files, *ASSETS} - set(zipfile.ZipFile(wheel).namelist()):
        sys.exit(f"{wheel.name} lacks {sorted(missing)}")
    shutil.rmtree(source)
    environment.pip("install", "--no-compile", wheel)


def install_from_git(environment):
    environment.pip("install", "--no-compile", f"git+{ROOT.as_uri()}")


def write_digits(folder, count=64):
    """Noise, in the four files of MNIST."""
    noise = random.Random(0)
    for part in ("train", "t10k"):
        images = struct.pack(">4I", 0x803, count, 28, 28) + noise.randbytes(count * 28 * 28)
        labels = struct.pack(">2I", 0x801, count) + bytes(n % 10 for n in range(count))
        (folder / f"{part}-images-idx3-ubyte").write_bytes(images)
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(labels)


def use(environment):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    (environment.folder / "example.py").write_text(example[1], "utf-8")
    shutil.copy(ROOT / "train.py", environment.folder)
    write_digits(environment.folder)
    environment.expect("", "python", "example.py")
    environment.expect("", "python", "-c", REPORT)
    environment.expect("CPU", "uopc", "doctor")
    environment.expect("test accuracy", "python", "train.py", "--data", ".", "--steps", "3")


def miss_extras(environment):
    for extra, (code, command, variables) in WITHOUT.items():
        advice = f"pip install '.[{extra}]' in a clone of uopc"
        environment.expect(advice, "python", "-c", code, fails=True, **variables)
        said = environment.expect(advice, *command, fails=True, **variables)
        if command[0] == "uopc" and "Traceback" in said:
            sys.exit(f"{command} should need one line to ask for {extra}:\n{said}")
    environment.expect("pip install mlxtend", "python", "train.py", fails=True)


WAYS = {"wheel": [install_wheel, use, miss_extras], "git": [install_from_git, use]}


def check(way):
    with tempfile.TemporaryDirectory(prefix="uopc-install-") as folder:
        environment = Environment(Path(folder))
        for step in WAYS[way]:
            step(environment)
    print(f"{way}: works on Python {platform.python_version()}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("way", nargs="?", choices=WAYS, help="(default: both, side by side)")
    chosen = parser.parse_args().way
    with ThreadPoolExecutor() as pool:
        list(pool.map(check, [chosen] if chosen else WAYS))
