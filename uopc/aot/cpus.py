"""The CPU that an export is for, and the code that checks for it when a model is opened.

Only the kernels use more than the baseline instruction set, and only features that are checked.
"""

from dataclasses import replace

from uopc.aot.builder import FunctionBuilder, Strings, bytes_constant
from uopc.errors import ExportError
from uopc.target import ARM_CAPABILITIES, Target

_NAMES = "sse2", "avx2", "avx512", "neon"
_EAX, _EBX, _ECX = range(3)
# The leaf, subleaf, register and bit with which `cpuid` reports each.
_X86_FEATURES = {
    "sse3": (1, 0, _ECX, 0), "ssse3": (1, 0, _ECX, 9), "sse4.1": (1, 0, _ECX, 19),
    "sse4.2": (1, 0, _ECX, 20), "popcnt": (1, 0, _ECX, 23), "avx": (1, 0, _ECX, 28),
    "fma": (1, 0, _ECX, 12), "f16c": (1, 0, _ECX, 29), "bmi": (7, 0, _EBX, 3),
    "avx2": (7, 0, _EBX, 5), "bmi2": (7, 0, _EBX, 8), "avx512f": (7, 0, _EBX, 16),
    "avx512dq": (7, 0, _EBX, 17), "avx512bw": (7, 0, _EBX, 30), "avx512vl": (7, 0, _EBX, 31),
    "avx512vbmi": (7, 0, _ECX, 1), "avx512vnni": (7, 0, _ECX, 11), "avxvnni": (7, 1, _EAX, 4),
    "avx512bf16": (7, 1, _EAX, 5),
}  # fmt: skip
_LAST_OF = {"haswell": "bmi2", "skylake-avx512": "avx512vl"}  # It has all those up to that one.
_OSXSAVE = 1, 0, _ECX, 27
_SAVED_REGISTERS = {"avx": 0x06, "avx512f": 0xE6}  # What the system must have enabled in XCR0.

# As bytes, because llvmlite has an assembler only for the machine that it runs on.
_X86_CODE = {
    # push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi; cpuid; eax to ecx go to [r8]; pop rbx; ret
    "void @cpuid(i32, i32, ptr)": "53 4989d0 89f8 89f1 0fa2 418900 41895804 41894808 5b c3",
    "i32 @xcr0()": "31c9 0f01d0 c3",  # xor ecx, ecx; xgetbv; ret
}


def target_named(name: str | None) -> Target:
    """It has this machine's operating system and number of threads."""
    if name is None:
        return Target.cpu()
    targets = {key: Target.cpu(isa) for isa in _NAMES for key in (isa, Target.cpu(isa).arch)}
    if name not in targets:
        raise ExportError(f"unknown CPU {name!r}: expected one of {', '.join(_NAMES)}")
    system = Target.cpu().triple.partition("-")[2]
    return replace(targets[name], triple=f"{targets[name].triple.partition('-')[0]}-{system}")


def _is_x86(target: Target) -> bool:
    return target.triple.startswith("x86")


def baseline(target: Target) -> Target:
    return Target("CPU", "x86-64" if _is_x86(target) else "generic", target.triple)


def required_features(target: Target) -> list[str]:
    known = [*_X86_FEATURES] if _is_x86(target) else [*ARM_CAPABILITIES]
    listed = target.features.split(",")
    implied = known[: known.index(_LAST_OF[target.arch]) + 1] if target.arch in _LAST_OF else []
    return [x for x in known if f"+{x}" in listed or (x in implied and f"-{x}" not in listed)]


def kernel_attributes(target: Target) -> str:
    features = ",".join(f"+{feature}" for feature in required_features(target))
    return f'"tune-cpu"="{target.arch}"' + f' "target-features"="{features}"' * bool(features)


def check_source(target: Target, strings: Strings) -> str:
    """`ptr @check_cpu()`, which returns null or a message."""
    f, features = FunctionBuilder("internal ptr @check_cpu()"), required_features(target)
    registers = f.let("alloca [3 x i32]")

    def cpuid(leaf: int, subleaf: int, register: int) -> str:
        f.do(f"call void @cpuid(i32 {leaf}, i32 {subleaf}, ptr {registers})")
        return f.let(f"load i32, ptr {f.at(registers, 'i32', register)}")

    def require_bits(word: str, mask: int, refusal: str) -> None:
        f.leave_if(f"icmp ne i32 {f.let(f'and i32 {word}, {mask}')}, {mask}", refusal)

    def require(leaf: int, subleaf: int, register: int, bit: int, refusal: str) -> None:
        f.leave_if(f"icmp ult i32 {cpuid(0, 0, _EAX)}, {leaf}", refusal)
        require_bits(cpuid(leaf, subleaf, register), 1 << bit, refusal)

    for feature in features:
        refusal = (
            f"ret ptr {strings[f'it was exported for a CPU with {feature}, which this lacks']}"
        )
        if _is_x86(target):
            require(*_X86_FEATURES[feature], refusal)
        elif "linux" in target.triple:
            entry, bit = ARM_CAPABILITIES[feature]
            word = f.let(f"call i64 @getauxval(i64 {entry})")
            require_bits(f.let(f"trunc i64 {word} to i32"), 1 << bit, refusal)
        if feature in _SAVED_REGISTERS:
            require(*_OSXSAVE, refusal)
            require_bits(f.let("call i32 @xcr0()"), _SAVED_REGISTERS[feature], refusal)
    f.do("ret ptr null")
    helpers = [
        f"define internal {head} naked noinline prologue {bytes_constant(bytes.fromhex(code))} "
        "{ unreachable }"
        for head, code in (_X86_CODE.items() if _is_x86(target) else ())
    ]
    return "\n".join(["declare i64 @getauxval(i64)", *helpers, f.text()])
