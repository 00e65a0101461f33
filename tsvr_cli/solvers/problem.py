"""The convex problem that every algorithm reduces to, batches of such problems, and their primal-dual points."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.errors import TsvrError
from tsvr_cli.losses import Hinge, Loss, Tube

type TargetIndices = Sequence[int] | IndexArray  # for each problem, the index of its row in `Design.targets`


@dataclass(frozen=True)
class Problem:
    """A regularized regression problem in u = (w, b). With residuals r = Gu - y and row weights s, it minimizes

        ridge/2 ‖u‖² + Σ s ( (r + shift)²/2 - tilt r + cost loss(r - margin) ).

    The squared term is included only if `squares` is true. `free_bias` excludes b from the norm. If `is_mirrored` is
    true, the problem is solved for -y and the solution is negated.

    If `outside` is positive, a variable epsilon ≥ 0 is optimized too. It moves each kink of the loss outward, and adds
    cost outside epsilon Σ s to the objective. At most the fraction `outside` of the rows then lies beyond the kinks.
    """

    ridge: float
    free_bias: bool = False
    squares: bool = False
    shift: float = 0.0
    tilt: float = 0.0
    loss: Loss | None = None
    cost: float = 1.0
    margin: float = 0.0
    outside: float = 0.0
    is_mirrored: bool = False

    def __post_init__(self) -> None:
        if self.loss is not None and not isinstance(self.loss, Loss):
            raise TsvrError(f"{self.loss!r} is not a loss; pass an instance of a Loss subclass as `loss`")
        if not self.ridge > 0:
            raise TsvrError(f"Problem requires ridge > 0, but ridge is {self.ridge:g}")
        if not self.cost > 0:
            raise TsvrError(f"Problem requires cost > 0, but cost is {self.cost:g}")
        if self.outside:
            self._check_optimized_epsilon()
        if self.squares:
            return
        if self.loss is None:
            raise TsvrError("Problem requires a loss if squares=False; pass a loss, or set squares=True")
        if self.shift:
            raise TsvrError(f"Problem requires shift=0 if squares=False, but shift is {self.shift:g}")
        if (
            self.free_bias
            and not self.loss.derivative_bounds[0] < self.tilt / self.cost < self.loss.derivative_bounds[1]
        ):
            min_slope, max_slope = (np.asarray(slope).item() for slope in self.loss.derivative_bounds)
            raise TsvrError(
                f"{self.formulation} has no unique finite minimizer: tilt / cost must be strictly between the loss's "
                f"minimum slope {min_slope:g} and maximum slope {max_slope:g}, but is {self.tilt / self.cost:g}"
            )

    def _check_optimized_epsilon(self) -> None:
        """Raise TsvrError if `outside` is out of range, or is incompatible with the other fields."""
        if not 0 < self.outside <= 1:
            raise TsvrError(f"Problem requires 0 <= outside <= 1, but outside is {self.outside:g}")
        if type(self.loss) not in (Hinge, Tube):
            raise TsvrError(f"Problem requires a Hinge or Tube loss if outside > 0, but loss is {self.loss!r}")
        if self.free_bias and not self.squares:
            condition = "outside > 0, free_bias=True and squares=False"
            if isinstance(self.loss, Hinge):
                raise TsvrError(f"Problem requires a Tube loss if {condition}, but loss is {self.loss!r}")
            if self.tilt:
                raise TsvrError(f"Problem requires tilt=0 if {condition}, but tilt is {self.tilt:g}")

    def with_fixed_epsilon(self, epsilon: float) -> Self:
        """Return the problem in which the optimized epsilon is replaced by the constant `epsilon`."""
        if isinstance(self.loss, Tube):
            return replace(self, loss=Tube(self.loss.radius + epsilon), outside=0.0)
        return replace(self, margin=self.margin + epsilon, outside=0.0)

    @property
    def formulation(self) -> str:
        """A description of the structure that solvers branch on. Problems with equal descriptions can be batched."""
        terms = ["squares"] if self.squares else []
        terms += [type(self.loss).__name__] if self.loss else []
        epsilon_suffix = " and an optimized epsilon" if self.outside else ""
        return f"{' + '.join(terms)} with a {'free' if self.free_bias else 'penalized'} bias{epsilon_suffix}"

    def with_negated_target(self) -> Self:
        """Return the same problem for the negated target, by toggling `is_mirrored`."""
        return replace(self, is_mirrored=not self.is_mirrored)

    def compute_equivalent_ridge(self, noise: float) -> float:
        """Return the penalty of a ridge regression with similar smoothing, given the typical residual size `noise`."""
        return self.ridge if self.squares else self.ridge / (self.cost / noise)


class Batch:
    """Problems of one formulation that are solved together. Each numeric attribute is a column of shape (k, 1).

    Solvers operate on `sign * y` and on b + shift. Mirrored problems therefore require no special handling, and a shift
    much larger than the residuals causes no loss of precision.
    """

    def __init__(
        self, problems: Sequence[Problem], dtype: np.dtype | type = float, target_indices: TargetIndices | None = None
    ) -> None:
        """Stack the parameters of `problems` into arrays of `dtype`.

        `target_indices` gives each problem's row of `Design.targets`. The default is 0 for all problems.
        """
        first_problem = problems[0]
        structures = {
            (problem.squares, problem.free_bias, type(problem.loss), bool(problem.outside)) for problem in problems
        }
        if len(structures) > 1:
            formulations = dict.fromkeys(problem.formulation for problem in problems)
            raise TsvrError(f"a batch cannot mix problem formulations, but got {' and '.join(formulations)}")
        self.problems = problems
        self.target_indices = np.asarray([0] * len(problems) if target_indices is None else target_indices, np.intp)
        self.has_free_bias, self.has_squared_term = first_problem.free_bias, first_problem.squares
        self.has_optimized_epsilon = bool(first_problem.outside)
        self.outside_fraction = np.array([[problem.outside] for problem in problems])
        self._loss = first_problem.loss and first_problem.loss.stack_losses(
            [problem.loss for problem in problems if problem.loss], dtype
        )
        parameters = [
            (
                problem.ridge,
                problem.shift,
                problem.tilt,
                problem.cost,
                problem.margin + problem.shift,
                -1 if problem.is_mirrored else 1,
            )
            for problem in problems
        ]
        self.ridge, self.shift, self.tilt, self.cost, self.margin, self.sign = np.array(parameters, dtype).T[:, :, None]

    def __len__(self) -> int:
        return len(self.problems)

    def take(self, problem_indices: Sequence[int] | np.ndarray) -> Batch:
        return Batch([self.problems[i] for i in problem_indices], target_indices=self.target_indices[problem_indices])

    def with_problems(self, problems: Sequence[Problem]) -> Batch:
        """Return a batch of `problems` with the same target indices."""
        return Batch(problems, target_indices=self.target_indices)

    @property
    def has_loss(self) -> bool:
        return self._loss is not None

    @property
    def loss(self) -> Loss:
        """The vectorized loss, whose parameters have one row for each problem. Requires `has_loss`."""
        assert self._loss is not None
        return self._loss

    @property
    def has_dual_equality(self) -> bool:
        """Whether the bias appears in no quadratic term, which gives the dual an equality constraint."""
        return self.has_free_bias and not self.has_squared_term

    def compute_excess(self, residuals: Array) -> Array:
        """Return the signed distance by which each of `residuals` lies beyond the nearest kink of the loss."""
        return self.loss.compute_excess(residuals - self.margin)

    def compute_smooth_derivatives(self, residuals: Array) -> Array:
        """Return the derivative of the squared and tilt terms with respect to each of `residuals`."""
        return residuals - self.tilt if self.has_squared_term else -self.tilt

    def restore_coefficients(self, coefficients: Array) -> Array:
        """Convert a solver's `coefficients` to solutions of the original problems, by undoing the shift and sign."""
        return self.sign * np.column_stack([coefficients[:, :-1], coefficients[:, -1:] - self.shift])


@dataclass(frozen=True)
class PrimalDualPoint:
    """An uncertified primal-dual point for each problem of a batch.

    `coefficients` has shape (k, coefficient_count). `multipliers` has shape (k, row_count), or (k, 0) without a loss,
    and holds the dual variables per unit of row weight: cost times the derivative of the loss.
    """

    coefficients: Array
    multipliers: Array


def stack_points(points: Sequence[PrimalDualPoint]) -> PrimalDualPoint:
    """Concatenate the primal-dual `points` of several batches along the problem axis."""
    return PrimalDualPoint(
        np.vstack([point.coefficients for point in points]), np.vstack([point.multipliers for point in points])
    )


def group_by_formulation(problems: Sequence[Problem]) -> list[list[int]]:
    """Return the indices of `problems`, grouped by formulation. Each group can be solved as one batch."""
    groups: dict[str, list[int]] = {}
    for i, problem in enumerate(problems):
        groups.setdefault(problem.formulation, []).append(i)
    return list(groups.values())
