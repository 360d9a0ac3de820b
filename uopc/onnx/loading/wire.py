"""Takes the weights out of a serialised model, so that parsing it copies none of them.

Protobuf's parser copies every field, and each read of one copies it again.
"""

from collections.abc import Iterator

_GRAPH, _INITIALIZER, _NAME, _RAW_DATA = 7, 5, 8, 9  # Field numbers, from onnx.proto.
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # By wire type.
_MIN_BYTES = 1 << 12


def without_raw_data(model: memoryview) -> tuple[bytes, dict[str, memoryview]]:
    """The model less the data of its large initializers, and that data by their names."""
    raw_data: dict[str, memoryview] = {}

    def initializer(message: memoryview) -> list[memoryview]:
        fields = list(_fields(message))
        last = {number: content for number, _, content in fields}
        raw_data.pop(name := bytes(last.get(_NAME) or b"").decode(), None)  # The last one counts.
        if (data := last.get(_RAW_DATA)) is None or len(data) < _MIN_BYTES:
            return [message]
        raw_data[name] = data
        return [whole for number, whole, _ in fields if number != _RAW_DATA]

    def stripped(message: memoryview, path: tuple[int, ...]) -> bytes:
        parts: list[bytes | memoryview] = []
        for number, whole, content in _fields(message):
            if number == path[0] and content is not None:
                inner = stripped(content, path[1:]) if path[1:] else b"".join(initializer(content))
                parts += [_varint(number << 3 | _LENGTH_DELIMITED), _varint(len(inner)), inner]
            else:
                parts.append(whole)
        return b"".join(parts)

    try:
        return stripped(model, (_GRAPH, _INITIALIZER)), raw_data
    except (LookupError, ValueError):  # The parser will say what is wrong.
        return bytes(model), {}


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview | None]]:
    """Each one's number, all its bytes, and its content if it is delimited by a length."""
    end = 0
    while (start := end) < len(message):
        tag, end = _read_varint(message, start)
        content = None
        if tag & 7 == _VARINT:
            _, end = _read_varint(message, end)
        elif tag & 7 == _LENGTH_DELIMITED:
            length, first = _read_varint(message, end)
            content = message[first : (end := first + length)]
        else:
            end += _FIXED_BYTES[tag & 7]
        if end > len(message):
            raise ValueError("a field is cut short")
        yield tag >> 3, message[start:end], content


def _read_varint(data: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        value |= ((byte := data[start + count]) & 127) << 7 * count
        if byte < 128:
            return value, start + count + 1
    raise ValueError("a number is too long")


def _varint(value: int) -> bytes:
    groups = [value >> shift & 127 for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([*(group | 128 for group in groups[:-1]), groups[-1]])
