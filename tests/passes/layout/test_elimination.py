from itertools import product

import numpy as np

from fissile.passes.layout import elimination
from fissile.passes.layout.elimination import Factor, minimise


def problem(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 4, 6).tolist()
    scopes = (sorted(rng.permutation(6)[: rng.integers(1, 4)].tolist()) for _ in range(9))
    return sizes, [Factor(tuple(s), rng.random([sizes[v] for v in s])) for s in scopes]


def cost(factors, states):
    return sum(f.costs[tuple(states[v] for v in f.variables)] for f in factors)


def test_it_finds_the_least_sum():
    for sizes, factors in map(problem, range(60)):
        least = min(cost(factors, states) for states in product(*map(range, sizes)))
        assert cost(factors, minimise(sizes, factors)) == least


def test_past_the_largest_table_it_still_beats_chance(monkeypatch):
    monkeypatch.setattr(elimination, "LARGEST_TABLE", 4)
    for sizes, factors in map(problem, range(30)):
        assert cost(factors, minimise(sizes, factors)) <= sum(f.costs.mean() for f in factors)
