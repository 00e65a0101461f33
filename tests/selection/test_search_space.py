"""Tests of pattern search and exhaustive search over a hyperparameter space."""

import numpy as np
import pytest

from tsvr_cli.parameters import make_log2_range
from tsvr_cli.selection.search_space import SearchDimension, SearchSpace


@pytest.fixture
def search_space():
    values = make_log2_range(1, "smaller").values
    return SearchSpace([SearchDimension("c", ("c",), values, values.index(1), 2)])


def test_pattern_search_finds_minimum_outside_default_grid(search_space):
    def score_candidates(candidates):
        return [1 + abs(np.log2(params["c"]) - 13) for params in candidates]

    assert search_space.search(score_candidates).params == {"c": 2**13}


def test_exhaustive_search_selects_simplest_tied_candidate(search_space):
    def score_candidates(candidates):
        return [2 if params["c"] < 0.25 else 1 - 1e-6 * np.log2(params["c"]) for params in candidates]

    selection = search_space.search(score_candidates, is_exhaustive=True)
    assert selection.params == {"c": 0.25}
    assert selection.boundary_names == ()
