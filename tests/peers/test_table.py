"""Runs the rows of every rows_*.py file."""

import importlib
from pathlib import Path

import pytest
import table
import torch

from uopc import Tensor

for path in sorted(Path(__file__).parent.glob("rows_*.py")):
    importlib.import_module(path.stem)


def label(case):
    return f"{case.name}-{case.dtype}-"


@pytest.mark.parametrize("case", table.ROWS, ids=label)
def test_matches_torch(case):
    table.compare(case)


@pytest.mark.parametrize("case", [row for row in table.ROWS if row.dtype == "float32"], ids=label)
def test_replays_under_jit(case):
    table.compare_jitted(case)


@pytest.mark.parametrize("case", table.REFUSALS, ids=label)
def test_refuses_as_torch_does(case):
    table.compare_refusal(case)


def test_every_public_method_has_a_row():
    public = {name for name in dir(Tensor) if not name.startswith("_")}
    assert sorted(public - table.COVERED) == []


@pytest.mark.parametrize("name", table.ALL)
def test_dlpack_both_ways(name):
    peer = torch.arange(12).reshape(3, 4).to(getattr(torch, name)).T[::2]
    x = Tensor(peer)
    back = torch.from_dlpack(x)
    assert (x.dtype.name, back.dtype) == (name, peer.dtype)
    assert x.tolist() == back.tolist() == peer.tolist()
