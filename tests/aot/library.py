"""Links an export into a shared library, and calls it as a C program would."""

import ctypes
import subprocess

import numpy as np

from uopc.aot.c_files import DTYPE_CODES

DTYPES = {code: name for name, code in DTYPE_CODES.items()}


class CTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p), ("dtype", ctypes.c_int32), ("rank", ctypes.c_int32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    )  # fmt: skip

    @staticmethod
    def of(array):
        shape = (ctypes.c_int64 * array.ndim)(*array.shape)
        return CTensor(array.ctypes.data, DTYPE_CODES[array.dtype.name], array.ndim, shape)

    def view(self):
        shape, dtype = self.shape[: self.rank], np.dtype(DTYPES[self.dtype])
        memory = (ctypes.c_char * (int(np.prod(shape)) * dtype.itemsize)).from_address(self.data)
        return np.ndarray(shape, dtype, memory)


class Refused(Exception):
    pass


class Exported:
    """A call returns views of the model's own memory."""

    def __init__(self, folder, weights=None, threads=0):
        (code,) = folder.glob("*.o")
        if not (shared := code.with_suffix(".so")).exists():
            subprocess.run(["cc", "-shared", code, "-pthread", "-lm", "-o", shared], check=True)
        self._library, self._name = ctypes.CDLL(str(shared)), code.stem
        header = code.with_suffix(".h").read_text()
        self._outputs = int(header.partition("_OUTPUTS ")[2].split()[0])
        self._model, path = ctypes.c_void_p(), weights or code.with_suffix(".weights")
        self._call("open", ctypes.byref(self._model), bytes(path), threads)

    def _call(self, verb, *arguments):
        function = self._library[f"{self._name}_{verb}_v1"]
        function.restype = ctypes.c_char_p if verb != "close" else None
        if message := function(*arguments):
            raise Refused(message.decode())

    def __call__(self, *arrays):
        arrays = [np.require(array, requirements="C") for array in arrays]
        inputs = (CTensor * len(arrays))(*map(CTensor.of, arrays))
        outputs = (CTensor * self._outputs)()
        self._call("run", self._model, inputs, outputs)
        return [output.view() for output in outputs]

    def close(self):
        self._call("close", self._model)
