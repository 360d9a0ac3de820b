"""The header and main.c of an export, and the text for its sizes."""

import hashlib
import math
import pkgutil
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from string import Template

from uopc.aot import cpus
from uopc.aot.variants import Model
from uopc.dtype import by_name
from uopc.engine.dynamic import MAX_SIZE
from uopc.engine.saved_call import ArraySpec
from uopc.runtime.formulas import Formula
from uopc.target import Target
from uopc.util.files import replacing
from uopc.util.warn import warn

INTERFACE_VERSION = 1
DTYPE_CODES = {  # They are ONNX's.
    "float32": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7, "bool": 9,
    "float16": 10, "float64": 11, "uint32": 12, "uint64": 13, "bfloat16": 16,
}  # fmt: skip
_INFIX = {
    "ADD": "+", "SUM": "+", "SUB": "-", "MUL": "*", "IDIV": "/", "MOD": "%", "AND": "&&",
    "CMPLT": "<", "CMPLE": "<=", "CMPEQ": "==",
}  # fmt: skip
_OPPOSITE = {"CMPLT": ">=", "CMPLE": ">", "CMPEQ": "!="}
_MAX_OPERATIONS = 24  # Formulas share their parts, so their text can be exponentially long.


def formula_text(formula: Formula, names: Sequence[str]) -> str:
    budget = iter(range(_MAX_OPERATIONS))

    def text_of(part: Formula) -> str:
        if isinstance(part, int) or part[0] == "slot":
            return str(part) if isinstance(part, int) else names[part[1]]
        if next(budget, None) is None:
            return "..."
        op, operands = part[0], [text_of(x) for x in part[1:] if x != 0 or part[0] != "SUM"]
        if op not in _INFIX:
            return f"-{operands[0]}" if op == "NEG" else f"{op.lower()}({', '.join(operands)})"
        text = f" {_INFIX[op]} ".join(operands).replace("+ -", "- ")
        return text if part is formula or len(operands) == 1 else f"({text})"

    return text_of(formula)


def guard_text(formula: Formula, answer: int, names: Sequence[str]) -> str:
    """A comparison gets its negative terms on the other side."""
    if isinstance(formula, int) or formula[0] not in _OPPOSITE:
        return f"{formula_text(formula, names)} == {answer:d}"
    sides: list[list[Formula]] = [[], []]
    for side, total in enumerate(formula[1:]):
        for term in total[1:] if isinstance(total, tuple) and total[0] == "SUM" else [total]:
            match term:
                case int() if term <= 0:
                    sides[1 - side] += [-term] * bool(term)
                case ("MUL", factor, int(scale)) if scale < 0:
                    sides[1 - side].append(factor if scale == -1 else ("MUL", factor, -scale))
                case _:
                    sides[side].append(term)
    left, right = (" + ".join(formula_text(x, names) for x in side) or "0" for side in sides)
    return f"{left} {(_INFIX if answer else _OPPOSITE)[formula[0]]} {right}"


def write(folder: Path, name: str, model: Model, target: Target) -> None:
    """A main.c that its user has edited is kept."""
    fields = {
        "name": name, "NAME": name.upper(), "version": INTERFACE_VERSION,
        "inputs": len(model.inputs), "outputs": len(model.output_names),
        "dtypes": ",\n".join(f"  UOPC_{x.upper()} = {code}" for x, code in DTYPE_CODES.items()),
        "description": "\n".join(map(_comment, _description(model, target))),
        "examples": "\n".join(_example_inputs(model)),
    }  # fmt: skip
    header, main = (
        Template((pkgutil.get_data(__name__, file) or b"").decode()).substitute(fields)
        for file in ("header.h.in", "main.c.in")
    )
    with replacing(folder / f"{name}.h") as draft:
        draft.write_text(header, "utf-8")
    path = folder / "main.c"
    if path.exists() and (old := path.read_bytes()) != _stamped(old.partition(b"\n")[2]):
        warn(f"export: {path} is kept as it is, because it has been edited")
        return
    with replacing(path) as draft:
        draft.write_bytes(_stamped(main.encode()))


def _stamped(text: bytes) -> bytes:
    digest = hashlib.sha256(text).hexdigest()[:12].encode()
    return (
        b"/* Written by uopc, which replaces it unless it has been edited: %s */\n" % digest + text
    )


def _comment(line: str) -> str:
    """A model's own names can hold anything."""
    return re.sub(r"\*/|/\*|\?\?|[\x00-\x1f\\]", "_", f" * {line}").rstrip()


def _description(model: Model, target: Target) -> Iterator[str]:
    spec, names = model.general.spec, model.general.variable_names

    def array_text(array: ArraySpec) -> str:
        return f"{array.dtype}[{', '.join(formula_text(size, names) for size in array.shape)}]"

    yield f"CPU: {' '.join([target.triple, *cpus.required_features(target)])}"
    yield "Inputs:"
    for number, port in enumerate(model.inputs):
        is_tensor = port.example_value is None
        note = ", which a run overwrites" * (is_tensor and number in spec.written)
        kind = array_text(spec.inputs[number]) if is_tensor else "int64[]"
        yield f"  {number}  {port.name}: {kind}{note}"
    yield "Outputs:"
    for number, (name, result) in enumerate(zip(model.output_names, spec.returned, strict=True)):
        yield f"  {number}  {name}: {array_text(spec.results[result])}"
    limits = [
        f"{low} <= {name} <= {high}"
        for name, (_, low, high) in zip(names, spec.variables, strict=True)
        if low > 1 or high < MAX_SIZE
    ]
    limits += [guard_text(*guard, names) for guards in spec.guards for guard in guards]
    if limits := [x for x in limits if not re.search(r"\d{16}", x)]:  # No memory is that large.
        yield "It takes all sizes that meet these conditions. It may refuse others:"
        yield from (f"  {limit}" for limit in dict.fromkeys(limits))


def _example_inputs(model: Model) -> Iterator[str]:
    for number, (_, dtype, shape, value) in enumerate(model.inputs):
        zeros = f"calloc({max(math.prod(shape), 1)}, {by_name(dtype).itemsize})"
        data = zeros if value is None else f"(int64_t[]){{{value}}}"
        sizes = f"(int64_t[]){{{', '.join(map(str, shape))}}}" if shape else "NULL"
        fields = f"{data}, UOPC_{dtype.upper()}, {len(shape)}, {sizes}"
        yield f"  inputs[{number}] = (uopc_tensor){{{fields}}};"
