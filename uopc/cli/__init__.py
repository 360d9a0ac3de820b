"""The `uopc` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import functools
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from uopc.errors import UopcError

_COMMANDS = {
    "doctor": "report what this machine offers, and run a small kernel on each device",
    "export": "compile an ONNX model into an object file for C programs",
    "generate": "stream text from a Hugging Face decoder",
    "ir": "print the decoder IR of a Hugging Face config.json",
    "run": "run an ONNX model or a saved Program on arrays in files",
    "tuning": "list, export, import or clear the results of searches",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    parser = _Parser(prog="uopc", description="A lazy tensor library and optimising compiler.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parse = functools.partial(parser.parse_args, words)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:  # The others may need packages that are not installed.
            module = importlib.import_module(f"uopc.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run, command=name)
            if command._subparsers is None:  # Files may then come before and after options.
                parse = functools.partial(command.parse_intermixed_args, words[1:])
    parsed = parse()
    try:
        status = int(parsed.run(parsed) or 0)
        sys.stdout.flush()
    except BrokenPipeError:  # As in `uopc ... | head`. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UopcError, ValueError, IndexError, OSError, ImportError, MemoryError) as error:
        print(f"uopc {parsed.command}: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
