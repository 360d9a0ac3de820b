"""Writes a function of an exported module: straight-line LLVM IR, with early exits."""

from collections.abc import Sequence
from typing import TypeAlias

from uopc.runtime.formulas import Formula

Value: TypeAlias = str | int  # An operand: a register, or a number.

_CHECKED = {"ADD": "sadd", "SUB": "ssub", "MUL": "smul"}
_COMPARISONS = {"CMPLT": "slt", "CMPLE": "sle", "CMPEQ": "eq"}


def bytes_constant(data: bytes) -> str:
    """Its type and its value."""
    escaped = "".join(f"\\{byte:02x}" for byte in data)
    return f'[{len(data)} x i8] c"{escaped}"'


class Strings(dict[str, str]):
    """The name of a global for each C string."""

    def __missing__(self, text: str) -> str:
        return self.setdefault(text, f"@string{len(self)}")

    def definitions(self) -> list[str]:
        terminated = {name: text.encode() + b"\0" for text, name in self.items()}
        return [f"{x} = private constant {bytes_constant(data)}" for x, data in terminated.items()]


class FunctionBuilder:
    def __init__(self, head: str, on_overflow: Sequence[str] = ()) -> None:
        """`on_overflow` are the instructions that leave the function if a size exceeds 64 bits."""
        self._lines, self._on_overflow = [f"define {head} nounwind {{"], on_overflow

    def do(self, *instructions: str) -> None:
        self._lines += [f"  {instruction}" for instruction in instructions]

    def let(self, instruction: str) -> str:
        self.do(f"{(name := f'%v{len(self._lines)}')} = {instruction}")
        return name

    def at(self, pointer: str, element: str, *indices: Value) -> str:
        """The address of an element of an array, or of a field of that."""
        typed = [f"{'i32' if n else 'i64'} {index}" for n, index in enumerate(indices)]
        return self.let(f"getelementptr {element}, ptr {pointer}, {', '.join(typed)}")

    def leave_if(self, condition: str, *instructions: str) -> None:
        """Both are instructions: one that gives an i1, and some that end in a `ret`."""
        flag, number = self.let(condition), len(self._lines)
        self.do(f"br i1 {flag}, label %leave{number}, label %next{number}")
        self._lines.append(f"leave{number}:")
        self.do(*instructions)
        self._lines.append(f"next{number}:")

    def text(self) -> str:
        return "\n".join([*self._lines, "}"])

    def evaluate(self, formulas: Sequence[Formula], slots: Sequence[Value]) -> list[Value]:
        """As `formulas.evaluator` does."""
        known: dict[Formula, Value] = {}

        def value_of(formula: Formula) -> Value:
            if isinstance(formula, int):
                return int(formula)
            if formula not in known:
                op, *operands = formula
                is_slot = op == "slot"
                known[formula] = (
                    slots[operands[0]] if is_slot else self.apply(op, *map(value_of, operands))
                )
            return known[formula]

        return [*map(value_of, formulas)]

    def apply(self, op: str, *operands: Value) -> Value:
        if op == "NEG":
            return self.apply("SUB", 0, *operands)
        if op == "SUM":
            *others, last = operands
            return self.apply("ADD", self.apply("SUM", *others), last) if others else last
        x, y = operands
        if op in _CHECKED:
            intrinsic = f"@llvm.{_CHECKED[op]}.with.overflow.i64"
            pair = f"{{i64, i1}} {self.let(f'call {{i64, i1}} {intrinsic}(i64 {x}, i64 {y})')}"
            self.leave_if(f"extractvalue {pair}, 1", *self._on_overflow)
            return self.let(f"extractvalue {pair}, 0")
        if op in _COMPARISONS:
            return self.let(f"zext i1 {self.let(f'icmp {_COMPARISONS[op]} i64 {x}, {y}')} to i64")
        if op == "AND":
            return self.let(f"select i1 {self.let(f'icmp eq i64 {x}, 0')}, i64 0, i64 {y}")
        function = {"MAX": "llvm.smax.i64", "MIN": "llvm.smin.i64", "IDIV": "floor_divide"}
        return self.let(f"call i64 @{(function | {'MOD': 'floor_modulo'})[op]}(i64 {x}, i64 {y})")
