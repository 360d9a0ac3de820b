"""What `jit` needs of the runtime in order to generate a call's shortcut."""

from uopc.runtime.cpu.c_api import BuiltinBuilder
from uopc.runtime.cpu.launch import PreparedRun
from uopc.runtime.cpu.memory import Memory

__all__ = ["BuiltinBuilder", "Memory", "PreparedRun"]
