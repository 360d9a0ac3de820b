"""Matrix products. Their names give the sizes as rows x inner x columns."""

from bench.workloads.base import Shape, Workload, everywhere, named, workload


def product(name: str, left: Shape, right: Shape) -> Workload:
    return workload(name, [left, right], **everywhere(lambda _, a, b: a @ b))


def matmul(rows: int, inner: int, columns: int) -> Workload:
    return product(named("matmul", rows, inner, columns), (rows, inner), (inner, columns))


def batched(batch: int, rows: int, inner: int, columns: int) -> Workload:
    name = named("matmul_batched", batch, rows, inner, columns)
    return product(name, (batch, rows, inner), (batch, inner, columns))


def left_transposed(rows: int, inner: int, columns: int) -> Workload:
    name, shapes = named("matmul_at", rows, inner, columns), [(inner, rows), (inner, columns)]
    return workload(name, shapes, **everywhere(lambda _, a, b: a.T @ b))


def linear(rows: int, inner: int, columns: int) -> Workload:
    name, shapes = named("linear", rows, inner, columns), [(rows, inner), (columns, inner)]
    return workload(name, shapes, **everywhere(lambda _, x, weight: x @ weight.T))


WORKLOADS = [
    matmul(1024, 1024, 1024),
    matmul(1000, 777, 1023),
    matmul(64, 64, 64),
    matmul(8192, 256, 16),
    matmul(16, 1024, 4096),
    matmul(64, 32768, 64),
    batched(64, 128, 64, 128),
    left_transposed(512, 1024, 768),
    linear(128, 576, 1536),
    linear(1, 2048, 8192),
    product(named("matvec", 4096, 4096), (4096, 4096), (4096,)),
    product(named("vecmat", 4096, 4096), (4096,), (4096, 4096)),
]
