"""Renders a lowered kernel as LLVM IR, in a form that needs no optimising passes."""

import functools
import itertools
import re
import struct

from uopc.codegen.ssa import Loop, Region, SsaKernel, SsaOp, SsaValue, live_values
from uopc.dtype import DType, Number, dtypes, to_bits
from uopc.ir.ops import Ops

# The three columns are for floats, signed integers and unsigned integers.
_BINARY: dict[Ops | SsaOp, tuple[str, str, str]] = {
    Ops.ADD: ("fadd", "add", "add"),
    Ops.SUB: ("fsub", "sub", "sub"),
    Ops.MUL: ("fmul", "mul", "mul"),
    Ops.DIV: ("fdiv", "", ""),
    Ops.QUOT: ("", "sdiv", "udiv"),
    Ops.REM: ("", "srem", "urem"),
    Ops.AND: ("", "and", "and"),
    Ops.OR: ("", "or", "or"),
    Ops.XOR: ("", "xor", "xor"),
    Ops.RAW_SHL: ("", "shl", "shl"),
    Ops.RAW_SHR: ("", "ashr", "lshr"),
    Ops.CMPLT: ("fcmp olt", "icmp slt", "icmp ult"),
    Ops.CMPLE: ("fcmp ole", "icmp sle", "icmp ule"),
    Ops.CMPEQ: ("fcmp oeq", "icmp eq", "icmp eq"),
    Ops.CMPNE: ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS: dict[Ops | SsaOp, tuple[str, str, str]] = {
    Ops.MAX: ("", "smax", "umax"),
    Ops.MIN: ("", "smin", "umin"),
    Ops.ABS: ("fabs", "abs", "abs"),
    Ops.SQRT: ("sqrt", "", ""),
    Ops.FLOOR: ("floor", "", ""),
    Ops.CEIL: ("ceil", "", ""),
    Ops.TRUNC: ("trunc", "", ""),
    Ops.ROUND: ("rint", "", ""),
    Ops.FMA: ("fma", "", ""),
    SsaOp.MULTIPLY_ADD: ("fmuladd", "", ""),
}
_COLUMN = {"float": 0, "signed": 1, "unsigned": 2, "bool": 2}
_POINTERS = frozenset({SsaOp.BUFFER, SsaOp.SCRATCH, SsaOp.ADDRESS})
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'


def symbol_for(name: str) -> str:
    """A name that the user chose gets a prefix, or it might clash with a C library function."""
    symbol = re.sub(r"[^A-Za-z0-9_?]", "_", name)
    return symbol if re.match(r"[rE](_|$|n\d)", symbol) else f"uopc_{symbol}"


def render(program: SsaKernel) -> str:
    """A module with `void name(i64* arguments, i64 task, i8* scratch)`."""
    return _LlvmRenderer().module(program)


@functools.cache
def _element(dtype: DType) -> str:
    """16-bit floats are held as their bits: they are only moved and converted."""
    return {dtypes.float32: "float", dtypes.float64: "double"}.get(dtype) or f"i{dtype.bitsize}"


def _memory_type(value: SsaValue) -> str:
    return "i8" if value.dtype is dtypes.bool else _element(value.dtype)


def _vector(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _type(value: SsaValue) -> str:
    return _vector("ptr" if value.op in _POINTERS else _element(value.dtype), value.lanes)


def _suffix(element: str, lanes: int) -> str:
    short = {"float": "f32", "double": "f64", "ptr": "p0"}.get(element, element)
    return short if lanes == 1 else f"v{lanes}{short}"


def _number(number: Number, dtype: DType) -> str:
    if dtype is dtypes.bool:
        return str(bool(number)).lower()
    if dtype.is_float and dtype.itemsize > 2:
        return "0x" + struct.pack(">d", number).hex()
    half = 1 << (dtype.bitsize - 1)
    return str((to_bits(number, dtype) + half) % (2 * half) - half)


def _constant(value: SsaValue) -> str:
    element = _element(value.dtype)
    if value.lanes == 1:
        return _number(value.arg, value.dtype)
    if value.constant is not None:
        return f"splat ({element} {_number(value.arg, value.dtype)})"
    return f"<{', '.join(f'{element} {_number(n, value.dtype)}' for n in value.arg)}>"


class _LlvmRenderer:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[SsaValue, str] = {}
        self._typed_names: dict[SsaValue, str] = {}
        self._declarations: dict[str, None] = {}
        self._numbers = itertools.count(1)
        self._label = "entry"

    def module(self, program: SsaKernel) -> str:
        self._region(program.body, live_values(program.body))
        signature = f'@"{symbol_for(program.name)}"(ptr %arguments, i64 %task, ptr %scratch)'
        head = [f"define void {signature} {_ATTRIBUTES} {{", "entry:"]
        return "\n".join([*head, *self._lines, "  ret void", "}", *self._declarations, ""])

    def _new_name(self, prefix: str = "%v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def _let(self, text: str) -> str:
        self._lines.append(f"  {(name := self._new_name())} = {text}")
        return name

    def _start_block(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._label = label

    def _name(self, value: SsaValue) -> str:
        """A PHI is named at its first use."""
        if value not in self._names:
            self._names[value] = _constant(value) if value.op is Ops.CONST else self._new_name()
        return self._names[value]

    def _typed(self, value: SsaValue) -> str:
        if (text := self._typed_names.get(value)) is None:
            text = self._typed_names[value] = f"{_type(value)} {self._name(value)}"
        return text

    def _operands(self, value: SsaValue) -> str:
        return ", ".join(map(self._typed, value.src))

    def _call(self, result: str, function: str, *arguments: tuple[str, str]) -> str:
        """Declares and calls a function. Each argument is a type and a value."""
        types = ", ".join(ty for ty, _ in arguments)
        self._declarations[f"declare {result} @{function}({types})"] = None
        call = f"call {result} @{function}({', '.join(map(' '.join, arguments))})"
        if result != "void":
            return self._let(call)
        self._lines.append(f"  {call}")
        return ""

    def _region(self, region: Region, live: set[SsaValue]) -> None:
        for statement in region.statements:
            if isinstance(statement, Loop):
                self._loop(statement, live)
            elif statement.op is SsaOp.STORE:
                self._store(statement)
            elif statement.op is SsaOp.PREFETCH:
                flags = [("i32", str(flag)) for flag in (*statement.arg.value, 1)]  # 1: data.
                address = ("ptr", self._name(statement.src[0]))
                self._call("void", "llvm.prefetch.p0", address, *flags)
            elif statement in live:
                self._names[statement] = self._instruction(statement)

    def _loop(self, loop: Loop, live: set[SsaValue]) -> None:
        before, body, after = self._label, self._new_name("loop"), self._new_name("done")
        counter, start, stop = (self._name(v) for v in (loop.counter, loop.start, loop.stop))
        may_skip = loop.start.constant is None or loop.stop.constant is None
        if may_skip:
            enter = self._let(f"icmp slt i64 {start}, {stop}")
            self._lines.append(f"  br i1 {enter}, label %{body}, label %{after}")
        else:
            self._lines.append(f"  br label %{body}")
        self._start_block(body)
        head = len(self._lines)
        self._region(loop.body, live)
        following = self._let(f"add nsw i64 {counter}, 1")
        again = self._let(f"icmp ne i64 {following}, {stop}")
        self._lines.append(f"  br i1 {again}, label %{body}, label %{after}")
        last = self._label
        self._start_block(after)
        phis = [f"  {counter} = phi i64 [{start}, %{before}], [{following}, %{last}]"]
        for values in zip(loop.initial, loop.carried, loop.updated, loop.results, strict=True):
            initial, carried, updated, result = map(self._name, values)
            ty = _type(values[0])
            entered, looped = f"[{initial}, %{before}]", f"[{updated}, %{last}]"
            phis.append(f"  {carried} = phi {ty} {entered}, {looped}")
            self._lines.append(f"  {result} = phi {ty} {f'{entered}, ' * may_skip}{looped}")
        self._lines[head:head] = phis

    def _instruction(self, value: SsaValue) -> str:
        op, src, ty = value.op, value.src, _type(value)
        if op in (SsaOp.BUFFER, SsaOp.SCALAR):
            return self._argument(value)
        if op is SsaOp.TASK:
            return "%task"
        if op is SsaOp.SCRATCH:
            return self._let(f"getelementptr i8, ptr %scratch, {self._operands(value)}")
        if op is SsaOp.ADDRESS:
            return self._let(f"getelementptr {_memory_type(value)}, {self._operands(value)}")
        if op is SsaOp.LOAD:
            return self._load(value)
        if op in (SsaOp.BROADCAST, SsaOp.BUILD):
            vector = "poison"
            for lane, part in enumerate(map(self._typed, src)):
                vector = self._let(f"insertelement {ty} {vector}, {part}, i32 {lane}")
            if op is SsaOp.BUILD:
                return vector
            zeros = f"<{value.lanes} x i32> zeroinitializer"
            return self._let(f"shufflevector {ty} {vector}, {ty} poison, {zeros}")
        if op is SsaOp.ANY:
            return self._any(src[0])
        if op is SsaOp.DOT:
            return self._dot(value)
        if op is SsaOp.EXTRACT:
            return self._let(f"extractelement {self._typed(src[0])}, i32 {value.arg}")
        if op is SsaOp.SHUFFLE:
            picks = f"<{value.lanes} x i32> <{', '.join(f'i32 {lane}' for lane in value.arg)}>"
            return self._let(f"shufflevector {self._operands(value)}, {picks}")
        if op in (Ops.CAST, Ops.RAW_CAST, Ops.BITCAST):
            return self._convert(value)
        if op is Ops.WHERE:
            return self._let(f"select {self._operands(value)}")
        return self._rarely(value) if op is Ops.RARELY else self._arithmetic(value)

    def _dot(self, value: SsaValue) -> str:
        (intrinsic, dtype), (*total, x, y) = value.arg, value.src
        element = "bfloat" if dtype is dtypes.bfloat16 else _element(dtype)
        narrow = _vector(element, x.lanes * x.dtype.itemsize // dtype.itemsize)
        arguments = [(_type(source), self._name(source)) for source in total]
        arguments += [(narrow, self._let(f"bitcast {self._typed(v)} to {narrow}")) for v in (x, y)]
        return self._call(_type(value), f"llvm.{intrinsic}", *arguments)

    def _argument(self, value: SsaValue) -> str:
        address = self._let(f"getelementptr i64, ptr %arguments, i64 {value.arg}")
        if value.op is SsaOp.BUFFER or value.dtype is not dtypes.bool:
            return self._let(f"load {_type(value)}, ptr {address}")  # The low bytes come first.
        return self._let(f"icmp ne i8 {self._let(f'load i8, ptr {address}')}, 0")

    def _arithmetic(self, value: SsaValue) -> str:
        op, x, ty = value.op, value.src[0], _type(value)
        if op in _BINARY:
            opcode = _BINARY[op][_COLUMN[x.dtype.kind]]
            return self._let(f"{opcode} {self._typed(x)}, {self._name(value.src[1])}")
        if op is Ops.NEG:
            negate = f"fneg {ty}" if x.dtype.is_float else f"sub {ty} zeroinitializer,"
            return self._let(f"{negate} {self._name(x)}")
        if op in (Ops.MAX, Ops.MIN) and x.dtype.is_float:
            return self._float_min_max(value)
        arguments = [(ty, self._name(source)) for source in value.src]
        if op is Ops.ABS and not x.dtype.is_float:
            arguments.append(("i1", "false"))  # abs(INT_MIN) is INT_MIN, and not poison.
        intrinsic = _INTRINSICS[op][_COLUMN[x.dtype.kind]]
        return self._call(ty, f"llvm.{intrinsic}.{_suffix(_element(x.dtype), x.lanes)}", *arguments)

    def _float_min_max(self, value: SsaValue) -> str:
        """On x86 this compare and select is one instruction. It keeps a NaN in x, but not in y."""
        x, y = value.src[::-1] if value.src[0].op is Ops.CONST else value.src
        ty, flags = _type(value), _vector("i1", value.lanes)
        order = "ogt" if value.op is Ops.MAX else "olt"
        wins = self._let(f"fcmp {order} {self._typed(y)}, {self._name(x)}")
        result = self._let(f"select {flags} {wins}, {self._typed(y)}, {self._typed(x)}")
        if y.constant is not None and y.constant == y.constant:
            return result
        is_nan = self._let(f"fcmp uno {self._typed(y)}, {self._name(y)}")
        return self._let(f"select {flags} {is_nan}, {self._typed(y)}, {ty} {result}")

    def _convert(self, value: SsaValue) -> str:
        (x,), ty = value.src, _type(value)
        source, target, operand = x.dtype, value.dtype, self._typed(x)
        if _type(x) == ty:
            return self._name(x)
        half = _vector("half", value.lanes)
        if value.op is Ops.BITCAST and dtypes.bool not in (source, target):
            opcode = "bitcast"
        elif source is dtypes.float16:
            opcode, operand = "fpext", f"{half} {self._let(f'bitcast {operand} to {half}')}"
        elif target is dtypes.float16:
            opcode, operand = "bitcast", f"{half} {self._let(f'fptrunc {operand} to {half}')}"
        elif source.is_float and target.is_float:
            opcode = "fpext" if target.itemsize > source.itemsize else "fptrunc"
        elif source.is_float:  # Out of range LLVM's result is poison, which would spread.
            opcode = "fptosi" if target.kind == "signed" else "fptoui"
            return self._let(f"freeze {ty} {self._let(f'{opcode} {operand} to {ty}')}")
        elif target.is_float:
            opcode = "sitofp" if source.kind == "signed" else "uitofp"
        elif target.bitsize < source.bitsize:
            opcode = "trunc"
        else:
            opcode = "sext" if source.kind == "signed" else "zext"
        return self._let(f"{opcode} {operand} to {ty}")

    def _any(self, flags: SsaValue) -> str:
        if flags.lanes == 1:
            return self._name(flags)
        bits = self._let(f"bitcast {self._typed(flags)} to i{flags.lanes}")
        return self._let(f"icmp ne i{flags.lanes} {bits}, 0")

    def _rarely(self, value: SsaValue) -> str:
        """If the condition holds in any lane, branches off to call libm for every lane."""
        condition, usual, *operands = value.src
        ty, element, lanes = _type(value), _element(value.dtype), value.lanes
        flag = self._any(condition)
        before, rare, after = self._label, self._new_name("rare"), self._new_name("done")
        self._lines.append(f"  br i1 {flag}, label %{rare}, label %{after}")
        self._start_block(rare)
        function = value.arg.name.lower() + "f" * (value.dtype is dtypes.float32)
        if lanes == 1:
            exact = self._call(element, function, *[(element, self._name(x)) for x in operands])
        else:
            exact = "poison"
            for i in range(lanes):
                parts = [self._let(f"extractelement {self._typed(x)}, i32 {i}") for x in operands]
                one = self._call(element, function, *[(element, part) for part in parts])
                exact = self._let(f"insertelement {ty} {exact}, {element} {one}, i32 {i}")
        mixed = self._let(f"select {self._typed(condition)}, {ty} {exact}, {self._typed(usual)}")
        self._lines.append(f"  br label %{after}")
        self._start_block(after)
        return self._let(f"phi {ty} [{self._name(usual)}, %{before}], [{mixed}, %{rare}]")

    def _load(self, value: SsaValue) -> str:
        pointer, *masks = value.src
        element, lanes = _memory_type(value), value.lanes
        ty, flags = _vector(element, lanes), _vector("i1", lanes)
        if masks or pointer.lanes > 1:
            opcode = "gather" if pointer.lanes > 1 else "load"
            suffixes = f"{_suffix(element, lanes)}.{_suffix('ptr', pointer.lanes)}"
            mask = self._name(masks[0]) if masks else "splat (i1 true)"
            address = (_type(pointer), self._name(pointer))
            arguments = address, ("i32", "1"), (flags, mask), (ty, "zeroinitializer")
            loaded = self._call(ty, f"llvm.masked.{opcode}.{suffixes}", *arguments)
        else:
            loaded = self._let(f"load {ty}, {self._typed(pointer)}, align {value.dtype.itemsize}")
        if value.dtype is dtypes.bool:
            return self._let(f"icmp ne {ty} {loaded}, zeroinitializer")
        return loaded

    def _store(self, store: SsaValue) -> None:
        pointer, value, *masks = store.src
        element, lanes, name = _memory_type(store), store.lanes, self._name(value)
        ty, address = _vector(element, lanes), self._name(pointer)
        if store.dtype is dtypes.bool:
            name = self._let(f"zext {self._typed(value)} to {ty}")
        plain = f"  store {ty} {name}, ptr {address}, align {store.dtype.itemsize}"
        if not masks:
            self._lines.append(plain)
        elif lanes > 1:
            mask = (_type(masks[0]), self._name(masks[0]))
            arguments = (ty, name), ("ptr", address), ("i32", "1"), mask
            self._call("void", f"llvm.masked.store.{_suffix(element, lanes)}.p0", *arguments)
        else:
            taken, after = self._new_name("store"), self._new_name("done")
            self._lines.append(f"  br {self._typed(masks[0])}, label %{taken}, label %{after}")
            self._lines += [f"{taken}:", plain, f"  br label %{after}"]
            self._start_block(after)
