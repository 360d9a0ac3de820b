"""Generates Python builtins: LLVM IR that calls CPython's C API, and reads `__slots__` directly.

A builtin takes one argument. It makes checks, any of which returns None if it fails, and then does
its work. The objects that it refers to are kept in a tuple, which is its `self`. So equal code
serves different objects, and is compiled once.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping
from typing import Any

from uopc.runtime.cpu.llvm import Library, runtime_library

_WORD = 8
_TYPE_OFFSET = object.__basicsize__ - _WORD  # `ob_type` ends an object's header,
_ITEMS_OFFSET = tuple.__basicsize__  # and a tuple's items follow its own.
_METH_O, _PY_EQ = 8, 2
_SYMBOL = "uopc_builtin"
_C_API = {
    "Py_IncRef": "void", "Py_DecRef": "void", "PyObject_GetAttr": "ptr", "PyObject_SetAttr": "i32",
    "PyObject_Vectorcall": "ptr", "PyObject_RichCompareBool": "i32", "PyObject_IsTrue": "i32",
    "PyObject_Size": "i64", "PyObject_GenericGetDict": "ptr", "PyType_GenericAlloc": "ptr",
    "PyTuple_New": "ptr", "PyLong_AsLongLong": "i64", "PyNumber_Add": "ptr",
    "PyWeakref_NewRef": "ptr",
}  # fmt: skip


class BuiltinBuilder:
    """Each string is a register. It owns the new references that it makes, until it returns."""

    argument = "%argument"

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._declarations: dict[str, str] = {}
        self._objects: list[object] = []
        self._owned: list[str] = []  # Stack slots, so that every exit can release them alike.
        self.none = self.constant(None)

    def let(self, instruction: str) -> str:
        self._lines.append(f"{(name := f'%v{len(self._lines)}')} = {instruction}")
        return name

    def _api(self, function: str, *arguments: str) -> str:
        """An argument is a register of a pointer, or else a type and a value."""
        typed = [text if " " in text else f"ptr {text}" for text in arguments]
        result, types = _C_API[function], ", ".join(text.split()[0] for text in typed)
        self._declarations[function] = f"declare {result} @{function}({types})"
        call = f"call {result} @{function}({', '.join(typed)})"
        if result != "void":
            return self.let(call)
        self._lines.append(call)
        return ""

    def _leave_unless(self, condition: str, exit: str) -> None:
        label = f"next{len(self._lines)}"
        self._lines += [f"br i1 {condition}, label %{label}, label %{exit}", f"{label}:"]

    def _own(self, new: str) -> str:
        self._owned.append(slot := f"%owned{len(self._owned)}")
        self._lines.append(f"store ptr {new}, ptr {slot}")
        self._leave_unless(self.let(f"icmp ne ptr {new}, null"), "error")
        return new

    def _field(self, target: str, offset: int) -> str:
        return self.let(f"getelementptr i8, ptr {target}, i64 {offset}")

    def _put(self, target: str, offset: int, value: str) -> None:
        """Into a field of a new object."""
        self._api("Py_IncRef", value)
        self._lines.append(f"store ptr {value}, ptr {self._field(target, offset)}")

    def _status(self, code: str) -> str:
        self._leave_unless(self.let(f"icmp sge i32 {code}, 0"), "error")
        return self.let(f"icmp ne i32 {code}, 0")

    # Values.

    def constant(self, value: object) -> str:
        self._objects.append(value)
        return self.item("%constants", len(self._objects) - 1)

    def item(self, sequence: str, index: int) -> str:
        """Of a tuple."""
        return self.let(f"load ptr, ptr {self._field(sequence, _ITEMS_OFFSET + _WORD * index)}")

    def slot(self, target: str, kind: type, name: str) -> str:
        """Of an object that is known to be a `kind`."""
        value = self.let(f"load ptr, ptr {self._field(target, _slot_offsets(kind)[name])}")
        self.require(self.let(f"icmp ne ptr {value}, null"))
        return value

    def attribute(self, target: str, name: str) -> str:
        return self._own(self._api("PyObject_GetAttr", target, self.constant(name)))

    def own_dict(self, target: str) -> str:
        return self._own(self._api("PyObject_GenericGetDict", target, "null"))

    def integer(self, value: str) -> str:
        """An i64."""
        return self._api("PyLong_AsLongLong", value)

    def call(self, function: object, *arguments: str) -> str:
        return self.call_register(self.constant(function), *arguments)

    def call_register(self, function: str, *arguments: str) -> str:
        array = self.let(f"alloca ptr, i32 {len(arguments) + 1}")
        for index, argument in enumerate(arguments):
            self._lines.append(f"store ptr {argument}, ptr {self._field(array, _WORD * index)}")
        count = f"i64 {len(arguments)}"
        return self._own(self._api("PyObject_Vectorcall", function, array, count, "null"))

    def weak_reference(self, target: str) -> str:
        return self._own(self._api("PyWeakref_NewRef", target, "null"))

    def new_tuple(self, *items: str) -> str:
        new = self._own(self._api("PyTuple_New", f"i64 {len(items)}"))
        for index, item in enumerate(items):
            self._put(new, _ITEMS_OFFSET + _WORD * index, item)
        return new

    def new(self, kind: type) -> str:
        """An instance whose slots are still empty."""
        return self._own(self._api("PyType_GenericAlloc", self.constant(kind), "i64 0"))

    def fill(self, target: str, template: object, changes: Mapping[str, str]) -> str:
        """Gives a `new` object the slots of `template`, except for the `changes`."""
        kind: type = type(template)
        for name, offset in _slot_offsets(kind).items():
            if name in changes or hasattr(template, name):
                self._put(
                    target, offset, changes.get(name) or self.constant(getattr(template, name))
                )
        return target

    def copy(self, template: object, **changes: str) -> str:
        return self.fill(self.new(type(template)), template, changes)

    # Conditions, which are i1.

    def is_(self, value: str, other: str) -> str:
        return self.let(f"icmp eq ptr {value}, {other}")

    def has_type(self, value: str, kind: type) -> str:
        found = self.let(f"load ptr, ptr {self._field(value, _TYPE_OFFSET)}")
        return self.is_(found, self.constant(kind))

    def equals(self, value: str, other: object) -> str:
        expected = self.constant(other)
        return self._status(self._api("PyObject_RichCompareBool", value, expected, f"i32 {_PY_EQ}"))

    def is_empty(self, value: str) -> str:
        return self.let(f"xor i1 {self._status(self._api('PyObject_IsTrue', value))}, true")

    def has_length(self, sequence: str, length: int) -> str:
        return self.let(f"icmp eq i64 {self._api('PyObject_Size', sequence)}, {length}")

    # Statements.

    def require(self, condition: str) -> None:
        self._leave_unless(condition, "miss")

    def choose(self, condition: str, then: Callable[[], str], otherwise: Callable[[], str]) -> str:
        number, chosen = len(self._lines), self.let("alloca ptr")
        self._lines.append(f"br i1 {condition}, label %then{number}, label %else{number}")
        for label, branch in ("then", then), ("else", otherwise):
            self._lines.append(f"{label}{number}:")
            value = branch()
            self._lines += [f"store ptr {value}, ptr {chosen}", f"br label %chosen{number}"]
        self._lines.append(f"chosen{number}:")
        return self.let(f"load ptr, ptr {chosen}")

    def store_word(self, array: str, index: int, value: str) -> None:
        self._lines.append(f"store i64 {value}, ptr {self._field(array, _WORD * index)}")

    def address(self, number: int) -> str:
        """A pointer, which is no part of the code."""
        return self.let(f"inttoptr i64 {self.integer(self.constant(number))} to ptr")

    def add_to_attribute(self, target: object, name: str, amount: int) -> None:
        owner = self.constant(target)
        total = self._api("PyNumber_Add", self.attribute(owner, name), self.constant(amount))
        self._status(self._api("PyObject_SetAttr", owner, self.constant(name), self._own(total)))

    def finish(self, result: str, *kept: object) -> Callable[[Any], Any]:
        """The builtin. It keeps those objects alive too."""
        exits = {"found": result, "miss": self.none, "error": "null"}
        self._lines.append("br label %found")
        for label, value in exits.items():
            self._lines += [f"{label}:", f"store ptr {value}, ptr %result", "br label %release"]
        self._lines.append("release:")
        self._api("Py_IncRef", returned := self.let("load ptr, ptr %result"))  # Both allow null.
        for slot in self._owned:
            self._api("Py_DecRef", self.let(f"load ptr, ptr {slot}"))
        head = [f"define ptr @{_SYMBOL}(ptr %constants, ptr %argument) nounwind {{"]
        for slot in "%result", *self._owned:
            head += [f"{slot} = alloca ptr", f"store ptr null, ptr {slot}"]
        source = "\n".join(
            [*head, *self._lines, f"ret ptr {returned}", "}", *self._declarations.values()]
        )
        _, definition = _method_definition(source, tuple(self._declarations))
        builtin: Callable[[Any], Any] = _new_builtin(definition, (*self._objects, kept), None)
        return builtin


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p), ("function", ctypes.c_void_p), ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )  # fmt: skip


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_MethodDefinition), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


@functools.cache  # For good: a builtin reads its definition until the last moment of its life.
def _method_definition(source: str, imports: tuple[str, ...]) -> tuple[Library, _MethodDefinition]:
    addresses = {x: ctypes.cast(ctypes.pythonapi[x], ctypes.c_void_p).value or 0 for x in imports}
    library = runtime_library(source, [_SYMBOL], addresses)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition := _MethodDefinition()))
    definition.name, definition.function = b"shortcut", library.address(_SYMBOL)
    definition.flags = _METH_O
    return library, definition


@functools.cache
def _slot_offsets(kind: type) -> dict[str, int]:
    """Found by looking for a marker in an instance, which holds for any version of CPython."""
    probe: Any = object.__new__(kind)
    words = (ctypes.c_size_t * (kind.__basicsize__ // _WORD)).from_address(id(probe))
    offsets = {}
    for name in (name for base in kind.__mro__ for name in vars(base).get("__slots__", ())):
        if not name.startswith("__"):
            setattr(probe, name, marker := object())
            offsets[name] = _WORD * list(words).index(id(marker))
            delattr(probe, name)
    return offsets
