"""`uopc ir`: prints the decoder IR of a config, or of a saved IR."""

import argparse
from pathlib import Path

from uopc.llm import DecoderIR, ModelConfig
from uopc.llm.checkpoint import Checkpoint, is_gguf
from uopc.llm.ir import from_document
from uopc.util.json_files import read_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a config.json, a saved IR, a folder or a name on the hub")
    parser.add_argument("--backward", action="store_true", help="give the nodes of the gradients")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="save JSON, not print")


def _read(name: str) -> DecoderIR:
    path = Path(name)
    if path.is_dir() or is_gguf(path) or not (path.exists() or path.suffix == ".json"):
        path = Checkpoint(name).require("config.json")
    document = read_json(path)
    if isinstance(document, dict) and {"config", "nodes"} <= document.keys():
        return from_document(document, path)
    try:
        return DecoderIR.from_config(ModelConfig.from_dict(document))
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def run(arguments: argparse.Namespace) -> None:
    ir = _read(arguments.config)
    if arguments.backward and not ir.is_backward:
        ir = ir.backward()
    if arguments.output:
        ir.save(arguments.output)
    else:
        print(ir.to_json().rstrip() if arguments.json else ir)
