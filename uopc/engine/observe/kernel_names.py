"""Unique names for kernels."""


class KernelNames:
    """Tells kernels with the same loop shape apart by n1, n2, ..., in order of first use."""

    def __init__(self) -> None:
        self._numbers: dict[str, dict[tuple[str, str, str], int]] = {}

    def give(self, shape: str, ast_key: str, device: str, opts: str) -> str:
        numbers = self._numbers.setdefault(shape, {})
        number = numbers.setdefault((ast_key, device, opts), len(numbers))
        return f"{shape}n{number}" if number else shape


NAMES = KernelNames()
