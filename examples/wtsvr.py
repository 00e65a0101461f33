"""Weighted TSVR: the weight of a row decreases with the distance of its target from those of its neighbors."""

import numpy as np
from scipy.spatial import KDTree

from tsvr_cli.variant import EPS, REG, C, Hinge, Problem, twin


def lower(rows, c, eps, reg):
    return Problem(ridge=reg, squares=True, shift=eps, loss=Hinge(), cost=c, margin=-eps)


def weigh(features, target):
    neighbor_indices = KDTree(features).query(features, min(10, len(target)))[1]
    deviations = np.abs(target - np.median(target[neighbor_indices], axis=1))
    weights = 1 / (1 + (deviations / (3 * np.median(deviations) + 1e-6)) ** 2)
    return weights, weights**2  # for the squared term, and for the hinge loss


ALGORITHM = twin("WTSVR", lower, [C, EPS, REG], weigh=weigh)
