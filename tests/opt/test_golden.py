"""The heuristics still give the stored schedules."""

import pytest

from tests.opt import golden


@pytest.mark.parametrize("name", golden.WORKLOADS)
def test_the_schedules_are_the_stored_ones(name):
    stored = (golden.FOLDER / f"{name}.txt").read_text("utf-8")
    assert golden.schedules(name) == stored, "if the change is meant, run: make golden"
