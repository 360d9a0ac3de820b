"""One variant as a function, which does what `SavedCall.bind` and `SavedCall.run` do.

It is `i1 variant(model, inputs, outputs, ptr message)`, and returns false if the sizes do not fit.
Otherwise it leaves null or an error in `message`. While the function is written, the table is a
list of operands. It is stored into a request for launch.ll before each stretch of launches.
"""

import functools
from collections.abc import Hashable
from typing import NamedTuple

from uopc.aot.builder import FunctionBuilder, Strings, Value
from uopc.aot.c_files import DTYPE_CODES, formula_text, guard_text
from uopc.aot.variants import Model
from uopc.aot.weights import WeightsFile
from uopc.engine.plan_spec import HostStep, Launch, Step
from uopc.errors import ExportError
from uopc.runtime.cpu.launch import FIRST_FUNCTION, CpuLaunch, EncodedSteps
from uopc.runtime.formulas import Formula
from uopc.runtime.steps import Argument, Assign, Branch, StopIfSet
from uopc.target import PAGE_BYTES

NO_MEMORY = "there is not enough memory"
_REQUEST_WORDS = 9


class Shared(NamedTuple):
    """What the variants have in common. The last three grow as their functions are written."""

    model: Model
    weights: WeightsFile
    strings: Strings
    kernels: dict[str, str]  # The symbol for each source.
    blocks: dict[Hashable, int]  # The number of each block of the model's memory, by its use.


class RunFunction:
    def __init__(self, shared: Shared, number: int) -> None:
        self._shared, self._number = shared, number
        self._variant = variant = shared.model.variants[number]
        self._spec, self._plan, self._names = (
            variant.spec,
            variant.spec.plan,
            variant.variable_names,
        )
        self._encoded = EncodedSteps([*map(self._encode, self._plan.steps)])
        head = f"i1 @variant{number}(ptr %model, ptr %inputs, ptr %outputs, ptr %message)"
        self._f = FunctionBuilder(head, self._failing("the sizes are too large"))
        self._values: list[Value] = [low for _, low, _ in self._spec.variables]
        self._table: list[Value] = []

    def source(self) -> str:
        f, plan = self._f, self._plan
        words = (
            _REQUEST_WORDS + len(self._encoded.formulas) + len(self._spec.words) + plan.own_slots
        )
        f.do(f"%request = alloca [{words} x i64]", "%weights = load i64, ptr %model")
        f.do(f"%threads = load i64, ptr {f.at('%model', '%Model', 0, 1)}")
        f.do(f"%turn = load i64, ptr {f.at('%model', '%Model', 0, 2)}")
        self._fill_table(self._bind_sizes())
        start, reads = 0, 0
        for index, step in enumerate(plan.steps):
            if isinstance(step, HostStep):
                self._launch(start, index)
                self._read_size(step, reads)
                start, reads = index + 1, reads + 1
        self._launch(start, len(plan.steps))
        self._return_outputs()
        return f"{self._steps_source()}\n{f.text()}"

    def _encode(self, step: Step) -> CpuLaunch | StopIfSet | Assign | Branch:
        """A kernel's number stands for its address, and a host step's stand-in is never run."""
        if not isinstance(step, Launch):
            return StopIfSet(Argument(0)) if isinstance(step, HostStep) else step
        entry = self._variant.kernels[step.kernel].entry
        (tasks,), function = entry.grid, FIRST_FUNCTION + step.kernel
        assert isinstance(tasks, int)
        return CpuLaunch(function, tasks, entry.scratch_bytes, step.arguments, entry.most_threads)

    def _steps_source(self) -> str:
        symbols, number = self._shared.kernels, self._number
        functions = [f"inttoptr (i64 {kind} to ptr)" for kind in range(FIRST_FUNCTION)]
        for kernel in self._variant.kernels:
            symbol = f'@"{kernel.entry.symbol}.{len(symbols)}"'
            functions.append(symbols.setdefault(kernel.source, symbol))
        arguments = [f"%Argument {{i64 {x}, i64 {y}}}" for x, y in self._encoded.arguments]
        steps = [
            f"%Step {{ptr {functions[function]}, i64 {tasks}, i64 {count}, "
            f"ptr getelementptr (%Argument, ptr @arguments{number}, i64 {first}), i64 {threads}}}"
            for function, tasks, count, first, threads in self._encoded.steps
        ]
        arrays = ("arguments", "%Argument", arguments), ("steps", "%Step", steps)
        return "\n".join(
            f"@{name}{number} = internal constant [{len(items)} x {kind}] [{', '.join(items)}]"
            for name, kind, items in arrays
        )

    def _failing(self, message: str) -> list[str]:
        return [f"store ptr {self._shared.strings[message]}, ptr %message", "ret i1 true"]

    def _decline_if(self, condition: str, message: str) -> None:
        """If no variant fits, the caller hears the general one's reason."""
        is_general = self._variant is self._shared.model.general
        self._f.leave_if(condition, *self._failing(message)[: int(is_general)], "ret i1 false")

    def _bind_sizes(self) -> list[Value]:
        """Reads the variables from the inputs, and checks them. Returns the inputs' addresses."""
        f, spec, ports = self._f, self._spec, self._shared.model.inputs
        numbers = {name: n for n, (name, _, _) in enumerate(spec.variables)}
        addresses: list[Value] = []
        given: list[tuple[Formula, str, str]] = []
        for number, port in enumerate(ports):
            label, field = f"input {number} ({port.name})", functools.partial(f.at, "%inputs")
            data = f.let(f"load ptr, ptr {field('%Tensor', number, 0)}")
            if port.example_value is not None:
                given.append((("slot", numbers[port.name]), f.let(f"load i64, ptr {data}"), label))
                continue
            addresses.append(f.let(f"ptrtoint ptr {data} to i64"))
            shape = f.let(f"load ptr, ptr {field('%Tensor', number, 3)}")
            for axis, size in enumerate(spec.inputs[number].shape):
                value = f.let(f"load i64, ptr {f.at(shape, 'i64', axis)}")
                given.append((size, value, f"axis {axis} of {label}"))
        unknown = set(range(len(spec.variables))) - set(spec.sizes_read)
        for size, value, _ in given:
            if not isinstance(size, int) and size[0] == "slot" and size[1] in unknown:
                unknown.remove(size[1])
                self._take_value(size[1], value)
        if unknown:
            name = self._names[min(unknown)]
            raise ExportError(f"it reads the Variable {name!r}, which is not among its arguments")
        expected = f.evaluate([size for size, _, _ in given], self._values)
        for (size, value, label), wanted in zip(given, expected, strict=True):
            text = formula_text(size, self._names)
            self._decline_if(f"icmp ne i64 {value}, {wanted}", f"{label} must be {text}")
        self._check_guards(0)
        offsets = self._shared.weights.state_offsets
        return addresses + [f.let(f"add i64 %weights, {offsets[name]}") for name in spec.state]

    def _take_value(self, variable: int, value: Value) -> None:
        _, low, high = self._spec.variables[variable]
        message = f"{self._names[variable]} must be from {low} to {high}"
        self._decline_if(f"icmp slt i64 {value}, {low}", message)
        self._decline_if(f"icmp sgt i64 {value}, {high}", message)
        self._values[variable] = value

    def _check_guards(self, phase: int) -> None:
        guards = self._spec.guards[phase]
        values = self._f.evaluate([size for size, _ in guards], self._values)
        for (size, answer), value in zip(guards, values, strict=True):
            message = f"it was exported for sizes with {guard_text(size, answer, self._names)}"
            self._decline_if(f"icmp ne i64 {value}, {answer:d}", message)

    def _reserve(self, use: Hashable, nbytes: Value, alternates: bool = False) -> Value:
        """Outputs alternate between two blocks, so that they can be the next run's inputs."""
        blocks, f = self._shared.blocks, self._f
        numbers = [blocks.setdefault((use, turn), len(blocks)) for turn in range(1 + alternates)]
        number = f.let(f"add i64 {numbers[0]}, %turn") if alternates else numbers[0]
        address = f.let(f"call i64 @reserve(ptr %model, i64 {number}, i64 {nbytes})")
        f.leave_if(f"icmp eq i64 {address}, 0", *self._failing(NO_MEMORY))
        return address

    def _fill_table(self, addresses: list[Value]) -> None:
        spec, plan, table = self._spec, self._plan, self._table
        offsets = self._shared.weights.constant_offsets[self._number]
        for slot, (kind, n) in enumerate(spec.words):
            if kind == "constant":
                table.append(self._f.let(f"add i64 %weights, {offsets[n]}"))
            elif kind == "scratch":
                table.append(self._reserve(("sent", slot), n))
            elif kind == "result":
                nbytes = spec.results[n].nbytes
                table.append(
                    self._reserve(("result", n), nbytes, True) if type(nbytes) is int else 0
                )
            else:
                table.append(
                    n if kind == "bits" else (addresses if kind == "input" else self._values)[n]
                )
        if plan.repeat is not None:
            table[plan.repeat[0]] = table[plan.repeat[2]]
        table += [0] * plan.own_slots
        table[len(spec.words) + plan.loop_slots] = self._reserve("arena", plan.arena_bytes)
        self._allocate_phase(0)

    def _allocate_phase(self, number: int) -> None:
        f, table, (outputs, bins) = self._f, self._table, self._plan.phases[number]
        sizes = f.evaluate([nbytes for _, nbytes in outputs + bins], table)
        for (slot, _), nbytes in zip(outputs, sizes, strict=False):
            if table[slot] == 0:
                table[slot] = self._reserve(self._spec.words[slot], nbytes, alternates=True)
        if bins:
            address = self._reserve(("bins", number), f.apply("SUM", *sizes[len(outputs) :]))
            for (slot, _), nbytes in zip(bins, sizes[len(outputs) :], strict=True):
                table[slot], address = address, f.let(f"add i64 {address}, {nbytes}")

    def _read_size(self, step: HostStep, number: int) -> None:
        f = self._f
        value = f.let(
            f"load i64, ptr {f.let(f'inttoptr i64 {self._table[step.sent_slot]} to ptr')}"
        )
        self._take_value(self._spec.sizes_read[number], value)
        self._check_guards(number + 1)
        self._table[step.received_slot] = value
        self._allocate_phase(number + 1)

    def _launch(self, start: int, stop: int) -> None:
        f, encoded = self._f, self._encoded
        most = functools.partial(functools.reduce, lambda x, y: f.apply("MAX", x, y))
        scratch = most(f.evaluate(encoded.symbolic_bytes, self._table), 0)
        caller, worker = (
            f.let(
                f"and i64 {f.apply('ADD', most([scratch, fixed]), PAGE_BYTES - 1)}, -{PAGE_BYTES}"
            )
            for fixed in (encoded.caller_bytes, encoded.worker_bytes)
        )
        threads = f.apply("MIN", "%threads", encoded.most_threads)
        all_workers = f.apply("MUL", worker, f.apply("SUB", threads, 1))
        address = self._reserve("scratch", f.apply("ADD", caller, all_workers))
        words = [
            f"ptrtoint (ptr @steps{self._number} to i64)", start, stop, threads,
            encoded.most_arguments, address, f.apply("ADD", address, caller), worker, -1,
            *f.evaluate(encoded.formulas, self._table), *self._table,
        ]  # fmt: skip
        for position, word in enumerate(words):
            f.do(f"store i64 {word}, ptr {f.at('%request', 'i64', position)}")
        stopped = f.let("call i64 @uopc_run(ptr %request)")
        for index in self._plan.check_numbers():
            if start <= index < stop:
                message = self._spec.message_of(index, self._names)
                f.leave_if(f"icmp eq i64 {stopped}, {index}", *self._failing(message))

    def _return_outputs(self) -> None:
        f, spec = self._f, self._spec
        results = [spec.results[number] for number in spec.returned]
        sizes = f.evaluate([size for result in results for size in result.shape], self._values)
        shapes = f.let(f"inttoptr i64 {self._reserve('shapes', 8 * len(sizes), True)} to ptr")
        for position, size in enumerate(sizes):
            f.do(f"store i64 {size}, ptr {f.at(shapes, 'i64', position)}")
        for position, (number, result) in enumerate(zip(spec.returned, results, strict=True)):
            data, rank = self._table[spec.words.index(("result", number))], len(result.shape)
            fields = (
                f"i64 {data}",
                f"i32 {DTYPE_CODES[result.dtype]}",
                f"i32 {rank}",
                f"ptr {shapes}",
            )
            for index, field in enumerate(fields):
                f.do(f"store {field}, ptr {f.at('%outputs', '%Tensor', position, index)}")
            shapes = f.at(shapes, "i64", rank)
        f.do(f"store i64 {f.let('xor i64 %turn, 1')}, ptr {f.at('%model', '%Model', 0, 2)}")
        f.do("store ptr null, ptr %message", "ret i1 true")
