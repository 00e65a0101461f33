"""Tests of the blocked Cholesky factorization."""

import numpy as np
import pytest

from tsvr_cli.backend.cholesky import Cholesky


@pytest.mark.parametrize("dimension", [1, 48, 49, 900])
def test_cholesky_solve_and_inverse(dimension):
    rng = np.random.default_rng(dimension)
    random_factor, rhs = rng.normal(size=(dimension, dimension + 5)), rng.normal(size=(2, dimension))
    matrix = random_factor @ random_factor.T + np.eye(dimension)
    factorization = Cholesky(matrix[None])
    np.testing.assert_allclose(factorization.solve(rhs) @ matrix, rhs, atol=1e-9)
    np.testing.assert_allclose(factorization.compute_inverse()[0] @ matrix, np.eye(dimension), atol=1e-9)
