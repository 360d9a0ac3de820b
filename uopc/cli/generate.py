"""`uopc generate`: streams a language model's answer."""

import argparse
import io
import json
import sys
from pathlib import Path
from typing import Any

from uopc import llm
from uopc.decode.sampling import Sampling
from uopc.llm.model import GENERATE_OPTIONS
from uopc.llm.quantize import KINDS

# Templates spell these as Python does too, and the text "False" would count as true.
_AS_JSON = {"True": "true", "False": "false", "None": "null"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder")
    add("prompt", help="a message, or without a chat template a text to continue; - reads stdin")
    add("-n", "--max-new-tokens", type=int, default=256, metavar="N", help="(default: 256)")
    add("--temperature", type=float, default=0, metavar="T", help="(default: 0, greedy)")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="and from the likeliest that add up to P")
    add("--seed", type=int, help="makes sampling repeatable")
    add("--until", action="append", default=[], metavar="TEXT", help="stop before this text")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--system", metavar="TEXT", help="a system message")
    form.add_argument("--raw", action="store_true", help="do not use the chat template")
    var = "for the chat template, such as enable_thinking=false; VALUE is JSON, or else a text"
    add("--var", action="append", default=[], type=_variable, metavar="NAME=VALUE", help=var)
    add("--quantize", choices=KINDS, help="hold the weights in fewer bits")
    add("--capacity", type=int, metavar="TOKENS", help="of the KV cache")
    add("--ir", type=Path, metavar="FILE", help="run these layers, as `uopc ir --json` writes them")
    add("--revision", help="a branch, a tag or a commit on the hub")


def _variable(word: str) -> tuple[str, Any]:
    name, equals, value = word.partition("=")
    is_reserved = name in (*GENERATE_OPTIONS, "messages", "prompt", "until")
    if not equals or not name.isidentifier() or is_reserved:
        raise argparse.ArgumentTypeError(f"expected a template's NAME=VALUE, got {word!r}")
    try:
        return name, json.loads(_AS_JSON.get(value, value))
    except ValueError:
        return name, value


def run(arguments: argparse.Namespace) -> None:
    sampling = Sampling(arguments.temperature, arguments.top_k, arguments.top_p, arguments.seed)
    if arguments.raw and arguments.var:
        raise ValueError("--var is for the chat template, which --raw leaves out")
    prompt = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    model = llm.load(
        arguments.model, llm.DecoderIR.load(arguments.ir).forward() if arguments.ir else None,
        quantize=arguments.quantize, capacity=arguments.capacity, revision=arguments.revision,
    )  # fmt: skip
    needs_template = arguments.system is not None or arguments.var
    if needs_template or (not arguments.raw and model.tokenizer.chat_template):
        turns = {"system": arguments.system, "user": prompt}
        prompt = [{"role": role, "content": x} for role, x in turns.items() if x is not None]
    options = vars(sampling) | dict(arguments.var) | {"max_new_tokens": arguments.max_new_tokens}
    pieces = model.stream(prompt, until=arguments.until, **options)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        for piece in pieces:
            print(piece, end="", flush=True)
    finally:
        print()
