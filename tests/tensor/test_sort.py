"""Sorts and selections at the sizes where their algorithm changes."""

import numpy as np
import pytest

from tests.support.guard_pages import guard_allocations
from uopc import Tensor, jit

LONG = (1 << 14) + 37
RNG = np.random.default_rng(0)
SPREAD = RNG.integers(-(2**63), 2**63, LONG)
FLOATS = RNG.standard_normal(LONG, np.float32)
KEYS = {
    "spread": SPREAD,
    "spread, in pairs": SPREAD[np.arange(LONG) % (LONG // 2)],
    "one outlier": np.append(SPREAD[1:] >> 40, 2**63 - 1),
    "crowded at the top": np.append(2**63 - 1 - (SPREAD[:40] & 7), SPREAD[40:]),
    "runs at the limit": (SPREAD[np.arange(LONG) // 16] & -(2**40)) - np.arange(LONG) % 16 + 16,
    "runs past the limit": (SPREAD[np.arange(LONG) // 18] & -(2**40)) - np.arange(LONG) % 18 + 18,
    "few values": SPREAD % 5,
    "all equal": SPREAD * 0,
    "floats": np.where(SPREAD % 9, FLOATS, np.resize(np.float32([np.nan, -0.0, 0, np.inf]), LONG)),
}


@pytest.mark.parametrize("name", KEYS)
def test_a_long_argsort_is_stable(name, monkeypatch):
    guard_allocations(monkeypatch, 1)
    values, order = Tensor(KEYS[name]).sort()
    np.testing.assert_array_equal(values.numpy(), np.sort(KEYS[name]))
    np.testing.assert_array_equal(order.numpy(), KEYS[name].argsort(kind="stable"))


def test_long_columns_of_any_length():
    sort = jit(lambda x: x.argsort(0, descending=True))
    for length in LONG, 2 * LONG, 3 * LONG + 1, 70, 3:
        keys = RNG.integers(0, 2**64, (length, 2), np.uint64) >> np.uint64([0, 50])
        np.testing.assert_array_equal(sort(Tensor(keys)).numpy(), (~keys).argsort(0, "stable"))


@pytest.mark.parametrize("dtype", [np.int32, np.float64])
def test_the_top_few_go_by_index_among_ties(dtype):
    keys = RNG.integers(0, 30, (4, 100)).astype(dtype)
    keys[0], keys[1, 2:] = 2**31 - 1, 2**31 - 1
    _, indices = Tensor(keys).topk(5, largest=False)
    np.testing.assert_array_equal(indices.numpy(), keys.argsort(kind="stable")[:, :5])
