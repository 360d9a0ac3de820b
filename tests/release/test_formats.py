"""Samples of the stored formats. Those that are not opened here are opened by their own tests."""

import json
import pickle
import re

import pytest

import uopc
from tests.support import manual
from tests.support.paths import FIXTURES
from uopc import Context, Tensor, dtypes, nn, tuning
from uopc.opt import Opt, Scheduler, Target


class Run:
    """Every kind of state that a training run saves."""

    def __init__(self, seed):
        Tensor.manual_seed(seed)
        self.model = [nn.Linear(3, 2), nn.BatchNorm(2)]
        weight, *others = nn.state.get_parameters(self.model)
        self.adam, self.sgd = nn.optim.Adam([weight], 0.1), nn.optim.SGD(others, 0.1, momentum=0.9)
        self.schedule = nn.optim.CosineAnnealingLR(self.adam, T_max=5)
        self.random = nn.state.random_state()
        self.narrow = Tensor([seed, -2.5], dtype=dtypes.bfloat16)

    @Context(TRAINING=1)
    def step(self):
        loss = (Tensor.randn(8, 3).sequential(self.model) - Tensor.rand(8, 2)).square().mean()
        self.adam.zero_grad(), self.sgd.zero_grad()
        loss.backward()
        self.adam.step(), self.sgd.step(), self.schedule.step()
        return loss.item()


def test_a_run_goes_on_from_a_checkpoint_of_version_1():
    """The file was saved by `Run(1)` after two steps, with the losses of its next three."""
    path, run = FIXTURES / "checkpoint-v1.safetensors", Run(2)
    nn.state.load_state_dict(run, unused := nn.state.safe_load(path), consume=True)
    assert unused == {}
    assert run.narrow.tolist() == [1, -2.5]
    losses = json.loads(nn.state.safe_metadata(path)["losses"])
    assert [run.step() for _ in losses] == pytest.approx(losses, rel=1e-4)


def test_objects_that_the_first_release_pickled_still_load():
    """A model after one step and other public objects, and then the losses of its next steps."""
    with (FIXTURES / "objects-v1.pickle").open("rb") as file:
        saved, losses = pickle.load(file), pickle.load(file)
    for expected in losses:
        saved["adam"].zero_grad()
        (loss := saved["x"].sequential(saved["model"])[:, 0].sum()).backward()
        saved["adam"].step()
        assert loss.item() == pytest.approx(expected, rel=1e-4)
    assert saved["methods"] == {name: getattr(Tensor, name) for name in saved["methods"]}
    assert saved["jitted"](saved["narrow"] * 0).tolist() == [1, 1]
    assert saved["explanation"].kernels[0].ops == saved["profile"].kernels[0].ops == ("exp",)


def test_functions_and_scopes_that_the_first_release_pickled_still_load():
    with (FIXTURES / "functions-v1.pickle").open("rb") as file:
        functions, scopes = pickle.load(file)
    assert functions == [
        uopc.no_grad, uopc.custom_gradient, tuning.actions, Tensor.__getitem__, Tensor.__float__
    ]  # fmt: skip
    no_grad, train = pickle.loads(pickle.dumps(scopes))
    with no_grad, train:
        assert Tensor.training
        assert not (Tensor.ones(1, requires_grad=True) * 2).requires_grad


def trials():
    (kernel,) = (Tensor.empty(32, 32) @ Tensor.empty(32, 32)).kernels(target := Target.cpu("avx2"))
    (scheduler := Scheduler(kernel, target)).apply_opt(Opt.upcast(1, 8))
    listed = [(2e-5, True, "", 0.5), (float("inf"), False, "it did not finish", 1.5)]
    return tuning.SearchResult(scheduler, [tuning.Trial(scheduler, *each) for each in listed])


def test_trials_are_written_as_in_version_1(tmp_path):
    trials().save(path := tmp_path / "trials.jsonl")
    lines = [file.read_text().splitlines() for file in (FIXTURES / "trials-v1.jsonl", path)]
    for old, new in (map(json.loads, pair) for pair in zip(*lines, strict=True)):
        for refined in ("features", "kernel"):
            assert type(old.pop(refined)) is type(new.pop(refined))
        assert old.items() <= new.items()


def test_each_sample_is_in_the_manual_and_in_a_test():
    samples = {path.name for path in FIXTURES.glob("*-v[0-9]*")}
    assert samples == set(re.findall(r"`([\w-]+-v\d+\.\w+)`", manual.text("compatibility.md")))
    tests = "".join(path.read_text("utf-8") for path in FIXTURES.parent.rglob("test_*.py"))
    assert [name for name in samples if f'"{name}"' not in tests] == []
