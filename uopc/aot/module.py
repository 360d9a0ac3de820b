"""The LLVM module of an export. Only its three entry points are visible to the linker."""

import pkgutil
import re
from string import Template

from uopc.aot import cpus
from uopc.aot.builder import FunctionBuilder, Strings, bytes_constant
from uopc.aot.c_files import DTYPE_CODES, INTERFACE_VERSION
from uopc.aot.run_function import NO_MEMORY, RunFunction, Shared
from uopc.aot.variants import Model
from uopc.aot.weights import WeightsFile
from uopc.dtype import by_name
from uopc.runtime.cpu import thread_pool
from uopc.target import Target

_LINUX_CORES = """
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i1024 @llvm.ctpop.i1024(i1024)
define internal i64 @usable_cores() nounwind {
  %set = alloca i1024
  store i1024 1, ptr %set  ; In case the call fails.
  call i32 @sched_getaffinity(i32 0, i64 128, ptr %set)
  %bits = load i1024, ptr %set
  %count = call i1024 @llvm.ctpop.i1024(i1024 %bits)
  %cores = trunc i1024 %count to i64
  ret i64 %cores
}"""
_MACOS_CORES = """
declare i64 @sysconf(i32)
define internal i64 @usable_cores() nounwind {
  %cores = call i64 @sysconf(i32 58)  ; _SC_NPROCESSORS_ONLN
  ret i64 %cores
}"""
_MADV_HUGEPAGE = "call i32 @madvise(ptr %new, i64 %size, i32 14)"


def module_source(name: str, model: Model, weights: WeightsFile, target: Target) -> str:
    shared, is_linux = Shared(model, weights, Strings(), {}, {}), "linux" in target.triple
    strings = shared.strings
    functions = [RunFunction(shared, number).source() for number in range(len(model.variants))]
    functions += [_run_source(name, model, strings), cpus.check_source(target, strings)]
    attributes = f" {cpus.kernel_attributes(target)} {{"
    for source, symbol in shared.kernels.items():
        head, body = re.sub('define void @".*?"', f"define void {symbol}", source).split(" {", 1)
        functions.append(head + attributes + body)
    lifetime = Template((pkgutil.get_data(__name__, "model.ll") or b"").decode()).substitute(
        name=name, version=INTERFACE_VERSION, blocks=len(shared.blocks), nbytes=weights.nbytes,
        header=bytes_constant(weights.header), header_bytes=len(weights.header),
        ask_for_huge_pages=_MADV_HUGEPAGE * is_linux, no_memory=strings[NO_MEMORY],
        no_file=strings["cannot read the weights file"],
        wrong_file=strings["the weights file is cut short, or comes from another export"],
        negative_threads=strings["the number of threads cannot be negative"],
    )  # fmt: skip
    cores = _LINUX_CORES if is_linux else _MACOS_CORES
    parts = thread_pool.source(target.triple), lifetime, cores, *strings.definitions(), *functions
    public = rf"\w+ @{name}_(open|run|close)_v{INTERFACE_VERSION}\("
    text = re.sub(f"(?m)^define (?!internal|{public})", "define internal ", "\n".join(parts))
    declaration = "(?m)^declare .*? (@[^(]+).*$"
    declarations = {found[1]: found[0] for found in re.finditer(declaration, text)}
    return "\n".join([re.sub(declaration, "", text), *declarations.values()])


def _run_source(name: str, model: Model, strings: Strings) -> str:
    """Makes the checks that all variants share, and then tries each."""
    head = f"ptr @{name}_run_v{INTERFACE_VERSION}(ptr %model, ptr %inputs, ptr %outputs)"
    f = FunctionBuilder(head)
    f.do("%message = alloca ptr")

    def refuse_if(condition: str, message: str) -> None:
        f.leave_if(condition, f"ret ptr {strings[message]}")

    refuse_if("icmp eq ptr %model, null", "the model is not open")
    for array, ports in ("inputs", model.inputs), ("outputs", model.output_names):
        if ports:
            refuse_if(f"icmp eq ptr %{array}, null", f"the array of {array} is NULL")
    for number, port in enumerate(model.inputs):
        tensor = f.let(f"load %Tensor, ptr {f.at('%inputs', '%Tensor', number)}")
        data, dtype, rank, shape = [f.let(f"extractvalue %Tensor {tensor}, {n}") for n in range(4)]
        label, axes = f"input {number} ({port.name})", len(port.example_shape)
        refuse_if(
            f"icmp ne i32 {dtype}, {DTYPE_CODES[port.dtype]}", f"{label} must be {port.dtype}"
        )
        refuse_if(f"icmp ne i32 {rank}, {axes}", f"{label} must have rank {axes}")
        if axes:
            refuse_if(f"icmp eq ptr {shape}, null", f"{label} has no shape")
        if all(port.example_shape):
            refuse_if(f"icmp eq ptr {data}, null", f"{label} has no data")
        itemsize, address = by_name(port.dtype).itemsize, f.let(f"ptrtoint ptr {data} to i64")
        misaligned = f"icmp ne i64 {f.let(f'urem i64 {address}, {itemsize}')}, 0"
        refuse_if(misaligned, f"{label} must be aligned to {itemsize} bytes")
    for number in range(len(model.variants)):
        call = f"call i1 @variant{number}(ptr %model, ptr %inputs, ptr %outputs, ptr %message)"
        f.leave_if(call, f"%result{number} = load ptr, ptr %message", f"ret ptr %result{number}")
    f.do(f"ret ptr {f.let('load ptr, ptr %message')}")
    return f.text()
