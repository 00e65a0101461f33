"""ADMM (Douglas-Rachford splitting), which requires one factorization and then two matrix products per iteration.

ADMM supports every loss and every operator, and is used where the interior point method's factorization in each
iteration is too expensive. The loss is applied to a copy v of the residuals r = Gu - y. With a penalty parameter ρ and
a relaxation parameter λ, one iteration is

    x ← x + λ (r - v)
    v = margin + prox(x - margin, cost/ρ),       with the multipliers ρ (x - v)
    u ← argmin  (the smooth terms) + ρ/2 Σ s (r - (2v - x))²

This follows Boyd, Parikh, Chu, Peleato and Eckstein, "Distributed optimization and statistical learning via the
alternating direction method of multipliers" (2011), where x is the sum of v and the scaled dual variable.
"""

from collections.abc import Iterator

import numpy as np

from tsvr_cli.arrays import Array
from tsvr_cli.linalg.kernel_matrix import DirectKernelOperator
from tsvr_cli.solvers.bias_and_epsilon import compute_proximal_epsilons
from tsvr_cli.solvers.design import Design
from tsvr_cli.solvers.problem import Batch, PrimalDualPoint

RELAXATION = 1.7  # any value below 2 converges, and 1.5 to 1.8 is usually fastest
INEXACT_RELAXATION = 1.4  # lower, to leave a stability margin for the errors of iterative solves
# The optimal rho is close to the mean curvature of the loss over the rows. These factors multiply the cost. Those for
# a hinge are also divided by the typical residual size, over which the kink is averaged.
SMOOTH_RHO_FACTOR = 0.5
HINGE_RHO_FACTOR = 0.35
HINGE_RHO_FACTOR_WITH_SQUARED_TERM = 1.2
MIN_RHO_WITH_SQUARED_TERM = 0.01
TYPICAL_RELATIVE_MULTIPLIER = 0.6  # the mean of |multiplier| / cost on noisy data
MIN_RHO_SCALE = 0.03  # the lower limit of the factor by which small multipliers reduce rho
DIVERGENCE_THRESHOLD_STDS = 1e3  # the mean distance of the rows from their kink, in target standard deviations


class ADMMSolver:
    """The ADMM iterates of a batch: `coefficients` is u, and `state` is x - margin."""

    def __init__(
        self,
        design: Design,
        batch: Batch,
        noise_scales: Array,
        warm_start: PrimalDualPoint | None = None,
        use_float64: bool = False,
    ) -> None:
        """Initialize the iterates of `batch` on `design` from `warm_start`, or from ridge regressions if it is None.

        `noise_scales` is a column of typical residual sizes, from which rho is chosen. The iteration uses the precision
        of the operator, unless `use_float64` is true.
        """
        self.design, self.batch = design, batch
        squared_term_weight = float(batch.has_squared_term)
        # Rounding to powers of two lets the problems of a search share factorizations.
        self.ridges = 2 ** np.floor(np.log2(batch.ridge / (squared_term_weight + _estimate_rho(batch, noise_scales))))
        self.hessian_scale = batch.ridge / self.ridges
        self.rho = self.hessian_scale - squared_term_weight
        self._solve_ridge_systems = design.operator.make_ridge_solver(self.ridges, batch.has_free_bias, is_inexact=True)
        if warm_start:
            self.coefficients = warm_start.coefficients.copy()
        else:
            self.coefficients = self._solve_ridge_systems(design.compute_ridge_rhs(batch, self.ridges))
        dtype = np.dtype(float) if use_float64 else design.operator.dtype
        self.state = np.empty((len(batch), design.row_count), dtype)
        self._relaxation = INEXACT_RELAXATION if design.operator.is_iterative else RELAXATION
        self.is_state_initialized = warm_start is not None
        # These copies have the working precision, so that no product is promoted to float64.
        self._cast_batch = batch if dtype == np.float64 else Batch(batch.problems, dtype, batch.target_indices)
        self._shifted_targets = (design.get_signed_targets(batch) + batch.margin).astype(dtype, copy=False)
        self._prox_step, self._cast_rho = (design.get_costs(batch) / self.rho).astype(dtype), self.rho.astype(dtype)
        self._derivative_offset = self._cast_batch.compute_smooth_derivatives(self._cast_batch.margin)
        self._epsilons: Array = np.zeros((len(batch), 1))
        if warm_start:
            fitted_values = design.operator.matmat(self._cast_coefficients())
            self.state[:] = fitted_values - self._shifted_targets + warm_start.multipliers / self.rho
            self._update_epsilons()

    def run_iterations(self, iteration_count: int) -> None:
        """Run `iteration_count` ADMM iterations.

        A direct kernel operator updates the fitted values incrementally. Each call recomputes them first, so that
        rounding error does not accumulate.
        """
        operator = self.design.operator
        tracked_values = (
            operator.matmat(self._cast_coefficients()) if isinstance(operator, DirectKernelOperator) else None
        )
        for _ in range(iteration_count):
            # An optimized epsilon depends on all rows, so it rules out the blockwise update.
            if tracked_values is None and not self.batch.has_optimized_epsilon:
                gradient = operator.compute_gradient(self._cast_coefficients(), self._update_block)
            else:
                fitted_values = operator.matmat(self._cast_coefficients()) if tracked_values is None else tracked_values
                gradient = operator.weighted_rmatmat(self._update_block(slice(None), fitted_values))
            gradient += self.design.compute_penalty_gradient(self.batch, self.coefficients)
            step = self._solve_ridge_systems(gradient)
            self.coefficients -= step / self.hessian_scale
            if tracked_values is not None and isinstance(operator, DirectKernelOperator):
                fitted_step = operator.recover_fitted_values(step, gradient, self.ridges)
                tracked_values = tracked_values - fitted_step / self.hessian_scale
            self.is_state_initialized = True

    def compute_mean_excess(self, scales: Array) -> float:
        """Return the mean distance of the rows from their kink, with each problem's distances divided by `scales`."""
        excess = self._cast_batch.loss.compute_excess(self._apply_prox(self.state)) - self._epsilons
        return self._compute_mean_magnitude(excess / scales)

    def compute_mean_relative_multiplier(self) -> float:
        """Return the mean of |multiplier - tilt| / cost."""
        return self._compute_mean_magnitude(
            (self.get_point().multipliers - self.batch.tilt) / self.design.get_costs(self.batch)
        )

    def _compute_mean_magnitude(self, values: Array) -> float:
        """Return the mean absolute value of `values` over the rows of nonzero weight."""
        return float(np.abs(values).mean(where=self.design.weights > 0))

    def get_point(self) -> PrimalDualPoint:
        """Return a copy of the current coefficients and multipliers."""
        return PrimalDualPoint(self.coefficients.copy(), self.rho * (self.state - self._apply_prox(self.state)))

    def _cast_coefficients(self) -> Array:
        return self.coefficients.astype(self.state.dtype, copy=False)

    def _apply_prox(self, state: Array, block: slice = slice(None)) -> Array:
        """Return v - margin, the proximal operator of the loss at `state`, which holds the rows of `block`."""
        loss = self._cast_batch.loss
        prox_step = self._prox_step if self.design.row_costs is None else self._prox_step[:, block]
        if not self.batch.has_optimized_epsilon:
            return loss.prox(state, prox_step)
        return state - np.copysign((loss.compute_excess(state) - self._epsilons).clip(0, prox_step), state)

    def _update_epsilons(self) -> None:
        if self.batch.has_optimized_epsilon:
            excess = self._cast_batch.loss.compute_excess(self.state)
            self._epsilons = compute_proximal_epsilons(
                excess, self._prox_step, self.design.weights, self.batch.outside_fraction, self._epsilons
            )

    def _update_block(self, block: slice, fitted_values: Array) -> Array:
        """Update x in `block` from its `fitted_values`, and return the derivatives of the next u-subproblem.

        The derivatives are with respect to the residuals.
        """
        residuals, state = fitted_values - self._shifted_targets[:, block], self.state[:, block]
        if self.is_state_initialized:
            state += self._relaxation * (residuals - self._apply_prox(state, block))
        else:
            state[:] = residuals
        self._update_epsilons()
        derivatives = (
            self._cast_rho * (residuals + state - 2 * self._apply_prox(state, block)) + self._derivative_offset
        )
        return derivatives + residuals if self.batch.has_squared_term else derivatives


def _estimate_rho(batch: Batch, noise_scales: Array) -> Array:
    """Return a column with the estimated optimal rho of each problem in `batch`, for residual sizes `noise_scales`."""
    if not batch.loss.is_piecewise_linear:
        rho = batch.cost * SMOOTH_RHO_FACTOR
    else:
        factor = HINGE_RHO_FACTOR_WITH_SQUARED_TERM if batch.has_squared_term else HINGE_RHO_FACTOR
        rho = batch.cost * factor / noise_scales
    return np.maximum(rho, MIN_RHO_WITH_SQUARED_TERM) if batch.has_squared_term else rho


def iterate_admm(
    design: Design, batch: Batch, noise_scales: Array, max_iterations: int, warm_start: PrimalDualPoint | None
) -> Iterator[PrimalDualPoint]:
    """Yield ADMM iterates of `batch` on `design` at increasing intervals, until `max_iterations` or divergence.

    The iteration starts from `warm_start`, if given. Rho is chosen from `noise_scales`, a column of typical residual
    sizes, and then adapted.
    """
    solver, completed_count = ADMMSolver(design, batch, noise_scales, warm_start), 0
    # The criteria below average over the batch, so each problem is rescaled to the largest noise scale.
    noise_scale = float(noise_scales.max())
    relative_scales = noise_scales / noise_scale
    target_std = float((design.get_target_stds(batch) / relative_scales).max())
    kink_offset = np.abs(batch.compute_excess(np.zeros((len(batch), 1))) / relative_scales).max()
    max_excess = DIVERGENCE_THRESHOLD_STDS * target_std + kink_offset
    is_adaptive, rho_scale = not design.operator.is_dense and batch.loss.is_piecewise_linear, 1.0
    while completed_count < max_iterations:
        # A certificate costs about four iterations, or one if each iteration runs several conjugate gradient steps.
        min_interval = 6 if design.operator.is_iterative else 12 if batch.has_squared_term or is_adaptive else 40
        iteration_count = max(min_interval, completed_count // 3)
        solver.run_iterations(iteration_count)
        completed_count += iteration_count
        yield (point := solver.get_point())
        if not (mean_excess := solver.compute_mean_excess(relative_scales)) < max_excess:
            return  # ADMM diverges if the rounding error of the Gram matrix exceeds the ridge
        # With very many coefficients, few multipliers may reach their bound, and rho should then decrease to match
        # them. With a squared term, this applies only if most residuals are small. If the residuals are small while
        # the multipliers are at their bound, ADMM stalls unless rho increases and the iteration uses float64.
        can_decrease_rho = is_adaptive and (mean_excess < noise_scale / 4 or not batch.has_squared_term)
        if (
            can_decrease_rho
            and (new_rho_scale := solver.compute_mean_relative_multiplier() / TYPICAL_RELATIVE_MULTIPLIER) < 0.5
        ):
            if not 0.4 < (new_rho_scale := max(new_rho_scale, MIN_RHO_SCALE)) / rho_scale < 2.5:
                solver = ADMMSolver(design, batch, relative_scales * noise_scale / new_rho_scale, point)
                rho_scale = new_rho_scale
        elif (
            new_noise_scale := max(mean_excess, noise_scale / 32)
        ) < noise_scale / 8 and noise_scale > 1e-5 * target_std:
            solver = ADMMSolver(design, batch, relative_scales * new_noise_scale, point, use_float64=True)
            noise_scale = new_noise_scale
