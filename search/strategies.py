"""Five ways to search. Each takes a `Search`, which ends it when the budget is spent."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, field

from uopc import tuning
from uopc.opt import Opt, OptError, Scheduler
from uopc.tuning import Search, Strategy

POPULATION, CHILDREN, CROSSOVER_RATE = 8, 48, 0.3
MEASURED = 8  # In each round, the candidates that the cost model ranks first.
# A tree node has BRANCHING * sqrt(visits) children, each the best-ranked of a few MUTANTS.
BRANCHING, MUTANTS, EXPLORATION = 1.5, 6, 0.3


def random_search(search: Search) -> None:
    """Independent samples, with no cost model."""
    while True:
        search.measure(search.sample())


def greedy(search: Search) -> None:
    """Appends the one opt that helps most, and starts afresh where none does."""
    current = search.best or search.measure(search.start())
    while True:
        steps = [_after(current.scheduler, opt) for opt in tuning.actions(current.scheduler)]
        trials = [search.measure(step) for step in search.rank(steps)[:MEASURED]]
        better = [trial for trial in trials if trial.correct and trial.seconds < current.seconds]
        current = (
            min(better, key=lambda t: t.seconds) if better else search.measure(search.sample())
        )


def evolutionary(search: Search) -> None:
    """Tournaments among the fastest, crossover of their opts, and mutation."""
    for candidate in [*search.seeds()[:POPULATION], *(search.sample() for _ in range(POPULATION))]:
        search.measure(candidate)
    while True:
        population = [trial.scheduler for trial in search.leaders(POPULATION)] or [search.sample()]
        children = []
        for _ in range(CHILDREN):
            first, second = (_tournament(search, population) for _ in range(2))
            crosses = search.random.random() < CROSSOVER_RATE
            children.append(search.mutate(_crossover(search, first, second) if crosses else first))
        for child in search.rank(children)[:MEASURED]:
            search.measure(child)


def _tournament(search: Search, population: list[Scheduler]) -> Scheduler:
    return population[min(search.random.randrange(len(population)) for _ in range(2))]


def _crossover(search: Search, first: Scheduler, second: Scheduler) -> Scheduler:
    cut = search.random.randint(0, len(first.applied_opts))
    child = search.start()
    for opt in first.applied_opts[:cut] + second.applied_opts[cut:]:
        child = _after(child, opt)
    return child


@dataclass
class _Node:
    scheduler: Scheduler
    seconds: float  # The best in its subtree.
    visits: int = 1
    children: list[_Node] = field(default_factory=list)


def tree(search: Search) -> None:
    """Monte Carlo tree search. A child is a mutation, and a node gains children with visits."""
    first = search.best or search.measure(search.sample())
    root = _Node(first.scheduler, first.seconds)
    while True:
        path = [root]
        while len((node := path[-1]).children) >= BRANCHING * math.sqrt(node.visits):
            path.append(max(node.children, key=lambda child: _ucb(child, node, root)))
        mutants = search.rank(search.mutate(node.scheduler) for _ in range(MUTANTS))
        trial = search.measure(mutants[0] if mutants else search.sample())
        seconds = trial.seconds if trial.correct else math.inf
        node.children.append(_Node(trial.scheduler, seconds))
        for ancestor in path:
            ancestor.visits += 1
            ancestor.seconds = min(ancestor.seconds, seconds)


def _ucb(child: _Node, parent: _Node, root: _Node) -> float:
    """The upper confidence bound: the relative speed, plus a bonus for few visits."""
    speed = root.seconds / child.seconds if math.isfinite(child.seconds) else 0
    return speed + EXPLORATION * math.sqrt(math.log(parent.visits) / child.visits)


def _after(scheduler: Scheduler, opt: Opt) -> Scheduler:
    """A copy with the opt applied, or unchanged if the opt is illegal."""
    changed = scheduler.copy()
    with contextlib.suppress(OptError):
        changed.apply_opt(opt)
    return changed


STRATEGIES: dict[str, Strategy] = {
    "beam": tuning.beam(2),
    "greedy": greedy,
    "random": random_search,
    "evolutionary": evolutionary,
    "tree": tree,
}
