"""Printed tensors, and the drawings as text. tests/notebooks shows them in real programs."""

import ast
import graphlib
import itertools
import math
import pkgutil
import random
import re
import subprocess
import sys
import tracemalloc
from html.parser import HTMLParser

import numpy as np
import pytest

from tests.support.awkward import NAME, awkward_profile
from uopc import Tensor, Variable, dtypes, jit, tuning
from uopc.engine.observe.records import Edge, ExplanationData, ProfileData
from uopc.graph import Program
from uopc.opt import Opt, Scheduler
from uopc.viz import DRAWINGS
from uopc.viz.dag import Box, dag_svg
from uopc.viz.graphs import uop_html
from uopc.viz.kernels import kernel_html, scheduler_html
from uopc.viz.layers import lay_out
from uopc.viz.notebook import explanation_html, profile_html
from uopc.viz.programs import graph_html, program_html
from uopc.viz.report import report_html
from uopc.viz.searches import search_html


class Page(HTMLParser):
    """The elements and the text of some markup, whose tags must be balanced."""

    def __init__(self, markup):
        super().__init__()
        self.elements, self.text, self._open = [], "", []
        self.feed(markup.encode().decode())
        assert not self._open

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))
        self._open += [] if name in ("meta", "link", "input") else [name]

    def handle_endtag(self, name):
        assert self._open.pop() == name

    def handle_data(self, text):
        self.text += "" if self._open[-1:] in (["style"], ["script"]) else text

    def of_class(self, name):
        return [found for _, found in self.elements if name in found.get("class", "").split()]


def values_in(tensor):
    text = repr(tensor).removeprefix("Tensor(")
    return text[: text.rindex("]") + 1]


def as_numpy_shows(array):
    return np.array2string(array, separator=", ", prefix="Tensor(")


@pytest.mark.parametrize("shape", [(1000,), (1001,), (7, 200), (9, 8, 6, 3), (1, 5000)], ids=str)
def test_a_tensor_prints_as_numpy_does(shape):
    array = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    assert values_in(Tensor(array)) == as_numpy_shows(array)
    assert values_in(Tensor(array).permute(*range(array.ndim)[::-1])) == as_numpy_shows(array.T)


@pytest.mark.parametrize("edge", [0, 1, 5])
def test_printing_follows_numpys_options(edge):
    array = np.arange(12 * 13, dtype=np.float32).reshape(12, 13)
    with np.printoptions(threshold=5, edgeitems=edge):
        assert values_in(Tensor(array, dtype=dtypes.bfloat16) + 1) == as_numpy_shows(array + 1)


def test_a_large_tensor_is_printed_without_a_copy():
    large = Tensor(np.ones((2000, 2000), np.float32))
    repr(large)  # Compiles.
    tracemalloc.start()
    text = repr(large)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < large.nbytes() / 20
    assert text.endswith("1., 1.]], shape=(2000, 2000), dtype=float32)")
    assert "[7, 7, 7, ..., 7, 7, 7]" in repr(Tensor([7]).expand(10**6, 10**6))


@pytest.mark.parametrize("size", [2, 2000])
@pytest.mark.parametrize("marked", [None, True])
def test_printing_changes_no_gradient_or_later_draw(size, marked):
    def run(show):
        Tensor.manual_seed(0)
        x = Tensor(np.arange(size, dtype=np.float32), requires_grad=marked)
        y = x * Tensor.rand(size)
        show(y), show(y[::2])
        y += x
        y.sum().backward()
        return x.grad.tolist(), y.tolist(), Tensor.rand(2).tolist()

    assert run(repr) == run(id)


def test_printing_under_jit_gives_the_shape():
    seen = []
    jit(lambda x: seen.append(f"{x} {x.sum()}") or x + 1)(Tensor.ones(5000))
    assert seen[0] == "Tensor(shape=(5000,), dtype=float32) Tensor(shape=(), dtype=float32)"


@pytest.mark.parametrize(("count", "longest"), [(0, 8), (1, 8), (40, 40), (500, 8)])
def test_a_layout_points_down_and_nothing_overlaps(count, longest):
    rng = random.Random(count)
    order = rng.sample(range(count), count)
    edges = [
        (rng.choice(order[max(place - reach, 0) : place]), order[place])
        for place in range(1, count)
        for reach in rng.sample([3, 5, 400], rng.randrange(3))
    ]
    widths = [rng.uniform(30, 200) for _ in range(count)]
    places, routes, width, _ = lay_out(widths, edges, 4, longest)
    for source, reader in edges:
        between = range(places[source].layer + 1, places[reader].layer)
        assert places[source].layer < places[reader].layer
        if len(between) < longest:
            assert [point.layer for point in routes[source, reader]] == list(between)
    spans = sorted((p.layer, p.x - w / 2, p.x + w / 2) for p, w in zip(places, widths, strict=True))
    assert all(a[0] < b[0] or a[2] < b[1] for a, b in itertools.pairwise(spans))
    assert all(0 <= left < right <= width < 1500 for _, left, right in spans)


def test_a_cycle_is_refused():
    with pytest.raises(graphlib.CycleError):
        dag_svg({"a": Box("a"), "b": Box("b")}, [("a", "b"), ("b", "a")])


def test_a_graph_has_a_box_for_each_uop_up_to_a_limit():
    x = Tensor([1.0, 2.0])
    page = Page(uop_html((x.exp() + x).uop))
    assert (len(page.of_class("box")), len(page.of_class("edge"))) == (3, 3)
    for _ in range(3000):
        x = x.sin()
    page = Page(uop_html(x.uop))
    assert (len(page.of_class("box")), len(page.of_class("edge"))) == (400, 399)
    assert "3,001 UOps" in page.text


def product():
    (kernel,) = (Tensor.empty(32, 24) @ Tensor.empty(24, 16)).kernels()
    return Scheduler(kernel)


def test_a_scheduler_shows_its_axes_opts_and_nest():
    scheduler = product()
    scheduler.apply_opt(Opt.upcast(1, 4))
    page = Page(scheduler_html(scheduler))
    kinds = [chip["class"].split()[-1] for chip in page.of_class("chip")]
    assert kinds == [rng.arg.type.name.lower() for rng in scheduler.rngs]
    assert all(part in page.text for part in (str(scheduler), "UPCAST(1,4)", scheduler.nest()))


def test_a_nest_defines_a_value_before_its_use_when_two_blocks_run_one_loop():
    x = Tensor.empty(32, 24)
    (kernel,) = (x.sin().cos().exp().tanh().sqrt().log().abs().sin().cos().exp()).sum(1).kernels()
    scheduler = Scheduler(kernel)
    scheduler.apply_opt(Opt.tile(0, 4))
    scheduler.apply_opt(Opt.swap(1, 2))
    text = scheduler.nest()
    (name,) = re.findall(r"(v\d+) = ", text)
    assert text.index(f"{name} = ") < text.index("acc0 add=")


def test_a_search_shows_the_best_so_far():
    times = [4e-5, 9e-5, math.inf, 2e-5, 3e-5]
    trials = [tuning.Trial(product(), t, t < 1, elapsed=n) for n, t in enumerate(times)]
    page = Page(search_html(tuning.SearchResult(trials[3].scheduler, trials)))
    assert "from 40.0 µs to 20.0 µs · 5 trials · 1 failed" in page.text
    (curve,) = page.of_class("curve")
    depths = [y for _, y in map(ast.literal_eval, curve["points"].split())]
    assert depths == sorted(depths)
    assert len(set(depths)) == 2
    for few in ([], trials[2:3], trials[:1]):
        assert "Search" in Page(search_html(tuning.SearchResult(trials[0].scheduler, few))).text


def test_a_program_is_drawn_even_if_it_is_unfinished_or_wrong():
    graph = Program().graph("main")
    product = graph.op("matmul", graph.input("x", ("Batch", 4)), graph.param("w", (4, 2)))
    graph.output("y", graph.op("add", product, "later", name="total"))
    page = Page(graph_html(graph))
    assert (len(page.of_class("box")), len(page.of_class("edge"))) == (6, 5)
    assert "not defined" in page.text
    graph.op("relu", "total", name="later")
    assert "It has a cycle" in Page(graph_html(graph)).text


def awkward_program():
    graph = (program := Program({NAME: 2})).graph(NAME.replace("/", ""))
    graph.output(NAME, graph.op(NAME, graph.input(NAME, (NAME,)), name=NAME * 2, note=NAME))
    return program_html(program)


def awkward_graph():
    scope = {"x": Tensor([1.0, 2.0])[: Variable(NAME, 1, 2).bind(2)]}
    exec(compile("y = x.exp()", NAME, "exec"), scope)
    return uop_html(scope["y"].uop)


AWKWARD = {
    "dag": lambda: dag_svg({0: Box(NAME, (NAME,), NAME, NAME)}, [], NAME),
    "graph": awkward_graph,
    "program": awkward_program,
    "kernel": lambda: kernel_html(product().get_optimized_ast(NAME)),
    "explanation": lambda: explanation_html(
        ExplanationData(awkward_profile().kernels, (Edge(0, 1, 4),))
    ),
    "profile": lambda: profile_html(awkward_profile()),
    "report": lambda: report_html(awkward_profile()),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_names_stay_text(name):
    page = Page(AWKWARD[name]())
    assert NAME.encode(errors="backslashreplace").decode() in page.text
    assert not any(tag == "blink" or "planted" in found for tag, found in page.elements)


def test_nothing_is_drawn_as_nothing():
    assert "No kernel ran" in Page(report_html(ProfileData())).text
    assert "No kernel ran" in Page(profile_html(ProfileData())).text
    assert "No kernel would run" in Page(explanation_html(ExplanationData())).text


@pytest.mark.parametrize("name", DRAWINGS)
def test_each_drawing_names_a_class_where_it_is_defined(name):
    drawn = pkgutil.resolve_name(name)
    assert f"{drawn.__module__}.{drawn.__name__}" == name
    assert callable(pkgutil.resolve_name(DRAWINGS[name]))


def test_importing_uopc_loads_no_drawing():
    script = "import sys, uopc; print([m for m in sys.modules if 'viz.' in m or m == 'IPython'])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
