"""Python runs this at start-up. It has uopc's NVRTC module record what it compiles."""

import importlib
import sys
from importlib.machinery import PathFinder


class RecordingFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "uopc.runtime.cuda.nvrtc":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_wrap(module):
            execute(module)
            importlib.import_module("tools.cuda_driver.cubins").record(module.Compiler)

        spec.loader.exec_module = execute_and_wrap
        return spec


sys.meta_path.insert(0, RecordingFinder)
