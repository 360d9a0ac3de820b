"""`uopc tuning`: manages the database of search results."""

import argparse
import sys
from pathlib import Path

from uopc import tuning
from uopc.cli import fit
from uopc.engine import kernel_file
from uopc.engine.autotune import database
from uopc.settings import tuning_folder
from uopc.target import costs_path, forget_costs
from uopc.util.json_files import write_document


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    actions.add_parser("list", help="show every entry").set_defaults(act=_list)
    export = actions.add_parser("export", help="write every entry to one JSON file")
    export.add_argument("file", nargs="?", type=Path, help="default: standard output")
    export.set_defaults(act=_export)
    bring = actions.add_parser("import", help="add exported entries, keeping the better of two")
    bring.add_argument("file", type=Path)
    bring.set_defaults(act=_import)
    clear = actions.add_parser("clear", help="forget the results of searches")
    clear.add_argument("--pinned", action="store_true", help="and the pinned schedules")
    clear.set_defaults(act=_clear)
    fitting = actions.add_parser("fit", help="adjust the heuristics' costs to this machine")
    fitting.add_argument("files", nargs="*", type=Path, help="saved kernels; default: typical ones")
    fitting.add_argument("--seconds", type=float, default=120)
    fitting.set_defaults(act=fit.run)
    measure = actions.add_parser("measure", help="check and time a saved kernel")
    measure.add_argument("file", type=Path)
    measure.set_defaults(act=_measure)


def run(arguments: argparse.Namespace) -> int:
    return int(arguments.act(arguments) or 0)


def _list(arguments: argparse.Namespace) -> None:
    entries = sorted(database.entries(), key=lambda e: (str(e.target), -(e.seconds or 0)))
    print(f"{len(entries)} entries in {tuning_folder()}")
    width = max([len(entry.name) for entry in entries], default=0)
    for number, entry in enumerate(entries):
        if number == 0 or entry.target != entries[number - 1].target:
            print(f"\n{entry.target}\n{'kernel':{8 + 2 + width}}  {'us':>9}  {'gain':>5}  opts")
        time = "" if entry.seconds is None else f"{entry.seconds * 1e6:.1f}"
        before, after = entry.heuristic_seconds, entry.seconds
        gain = f"{before / after:.2f}" if before and after else ""
        is_plain = entry.opts is None and not entry.choices
        opts = "(heuristic)" if is_plain else " ".join(map(str, entry.opts or entry.choices))
        note = " (pinned)" * entry.pinned + " (at the roof)" * entry.at_the_roof
        print(f"{entry.kernel[:8]}  {entry.name:{width}}  {time:>9}  {gain:>5}  {opts}{note}")


def _export(arguments: argparse.Namespace) -> None:
    if arguments.file is None:
        sys.stdout.write(database.bundle())
    else:
        write_document(arguments.file, database.bundle())


def _import(arguments: argparse.Namespace) -> None:
    entries = database.read_bundle(arguments.file)
    added = sum(map(database.store_if_better, entries))
    print(f"{added} of {len(entries)} entries imported into {tuning_folder()}")


def _clear(arguments: argparse.Namespace) -> None:
    entries = () if arguments.pinned else database.entries(quietly=True)
    kept = {entry.path for entry in entries if entry.pinned}
    paths = [path for path in database.files() if path not in kept]
    for path in paths:
        database.remove(path)
    if (costs := costs_path()).exists():
        database.remove(costs)
        forget_costs()
        print("The fitted costs are removed.")
    print(f"{len(paths)} entries removed" + f", {len(kept)} pinned ones kept" * bool(kept))


def _measure(arguments: argparse.Namespace) -> int:
    scheduler = kernel_file.read(arguments.file)
    measured = tuning.measure(scheduler)
    print(f"{scheduler!r}: {measured.error or f'correct, {measured.seconds * 1e6:.1f} us'}")
    return int(not measured.correct)
