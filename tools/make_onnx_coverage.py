"""Rewrites the table of operators in onnx.md from those that are declared."""

import re
from collections import defaultdict
from pathlib import Path

from onnx import defs

import uopc.onnx.ops  # noqa: F401  Declares the operators.
from uopc.graph.registry import _ops
from uopc.onnx.loading.schemas import NEWEST_OPSET
from uopc.onnx.registry import OPERATORS

PAGE = Path(__file__).parents[1] / "docs" / "onnx.md"
TABLE = re.compile(r"^\| Kind \| Count \| Operators \|\n(?:\|.*\n)*", re.MULTILINE)
EXPANDED, REFUSED = "Expanded from ONNX's definition", "Refused"


def kinds():
    """The operators of each kind. A kind that is built in is a module of uopc/onnx/ops."""
    versions, found = defaultdict(list), defaultdict(list)
    for schema in defs.get_all_schemas_with_history():
        if not schema.domain and schema.since_version <= NEWEST_OPSET:
            versions[schema.name].append(schema)
    for name, schemas in sorted(versions.items()):
        first = min(schema.since_version for schema in schemas)
        defined = [
            schema.since_version
            for schema in schemas
            if schema.has_function or schema.has_context_dependent_function
        ]
        if declared := OPERATORS.get(("", name)):
            module = _ops[declared[0].name].function.__module__.rpartition(".")[2]
            kind, since = f"`{module}`", min([known.since for known in declared] + defined)
        else:
            kind, since = (EXPANDED, min(defined)) if defined else (REFUSED, first)
        found[kind].append(name + f" (from {since})" * (since > first))
    others = defaultdict(list)
    for (domain, name), declared in sorted(OPERATORS.items()):
        if declared and domain != "uopc" and (domain or name not in versions):
            others["onnxruntime's own"].append(name)
    last = {kind: found.pop(kind) for kind in (EXPANDED, REFUSED)}
    return {**dict(sorted(found.items())), **others, **last}


def with_table(page):
    rows = [f"| {kind} | {len(names)} | {', '.join(names)} |\n" for kind, names in kinds().items()]
    page, count = TABLE.subn("| Kind | Count | Operators |\n|---|---|---|\n" + "".join(rows), page)
    assert count == 1, "the page has no table of operators"
    return page


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text("utf-8")), encoding="utf-8")
