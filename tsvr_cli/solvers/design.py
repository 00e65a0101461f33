"""The training data of a batch of problems: a design operator and one or more targets."""

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.backend.base import get_backend
from tsvr_cli.linalg.dense_operator import DenseOperator
from tsvr_cli.linalg.operator import DesignOperator, PrimalOperator
from tsvr_cli.solvers.problem import Batch


class Design:
    """A design operator G with its targets y, and the terms of the objective that depend on them.

    `target` is the array as it was passed, of shape (row_count,) or (target_count, row_count). `targets` is a
    two-dimensional view of it, from which `Batch.target_indices` selects a row for each problem.
    """

    def __init__(
        self,
        operator: DesignOperator,
        target: Array,
        target_offset: float | Array = 0.0,
        row_costs: Array | None = None,
    ) -> None:
        """`target_offset`, a scalar or one value per target, was subtracted from `target` to center it.

        `operator` represents the design matrix. The offset affects only the penalty on the bias. `row_costs` multiplies
        each row's loss, for problems that weight the loss and the squared term differently.
        """
        self.operator, self.target, self.target_offset, self.row_costs = operator, target, target_offset, row_costs
        self.row_count, self.coefficient_count, self.weights = (
            operator.row_count,
            operator.coefficient_count,
            operator.weights,
        )
        self.targets = np.atleast_2d(target)
        self._target_offsets = np.full(len(self.targets), target_offset, float)[:, None]
        self._moments: Array | None = None
        self._target_stds: Array | None = None

    @classmethod
    def from_matrix(cls, matrix: Array, target: Array, weights: Array | None = None) -> Design:
        """Return the design of a dense `matrix` whose last column is all ones, with `target` and row `weights`."""
        return cls(DenseOperator(matrix, weights), target)

    @property
    def dense_operator(self) -> DenseOperator:
        """The operator, narrowed to the dense type, for solvers that access individual rows."""
        assert isinstance(self.operator, DenseOperator)
        return self.operator

    def take(self, row_indices: IndexArray) -> Design:
        """Return a design that holds a copy of the rows at `row_indices`. Requires a PrimalOperator."""
        assert isinstance(self.operator, PrimalOperator)
        return self.take_with_operator(self.operator.take(row_indices), row_indices)

    def take_with_operator(self, operator: DesignOperator, row_indices: IndexArray) -> Design:
        """Return the design of the rows at `row_indices`, given the `operator` of those rows."""
        row_costs = None if self.row_costs is None else self.row_costs[row_indices]
        return Design(operator, self.target[..., row_indices], self.target_offset, row_costs)

    def get_costs(self, batch: Batch, block: slice = slice(None)) -> Array:
        """Return the cost of each loss in `batch`: a column, or with row costs one value per row of `block`."""
        return batch.cost if self.row_costs is None else batch.cost * self.row_costs[block]

    @property
    def loss_weights(self) -> Array:
        """The row weights of the loss term."""
        return self.weights if self.row_costs is None else self.weights * self.row_costs

    def with_operator(self, operator: DesignOperator) -> Design:
        """Return a design with the same targets and another `operator` for the same rows."""
        return Design(operator, self.target, self.target_offset, self.row_costs)

    def make_sketch(self, row_count: int) -> tuple[Design, IndexArray] | None:
        """Return a cheaper approximation on about `row_count` rows and their indices, or None if there is none."""
        sketch = self.operator.make_sketch(row_count)
        return sketch and (self.take_with_operator(*sketch), sketch[1])

    def restrict_to_rows(self, row_indices: IndexArray) -> Design:
        """Return the design of a fold that trains on `row_indices`.

        A small dense matrix is copied. Any other operator is shared, with weight 0 for the remaining rows.
        """
        if self.operator.is_dense and self.row_count * self.coefficient_count <= get_backend().max_block_elements:
            return self.take(row_indices)
        return self.with_operator(self.operator.mask_rows(row_indices))

    @property
    def moment(self) -> Array:
        """The moment vector GᵀSy, with one row per target if `target` is two-dimensional."""
        if self._moments is None:
            self._moments = self.operator.weighted_rmatmat(self.targets)
        return self._moments if self.target.ndim == 2 else self._moments[0]

    def select_by_target(self, batch: Batch, values: Array) -> Array:
        """Return the row of `values`, which has one row per target, for each problem of `batch`.

        For a single target, `values` is returned without a copy, and broadcasts over the problems.
        """
        return values if len(values) == 1 else values[batch.target_indices]

    def get_signed_targets(self, batch: Batch, row_indices: slice | IndexArray = slice(None)) -> Array:
        """Return the target of each problem of `batch` at `row_indices`, negated for mirrored problems."""
        return batch.sign * self.select_by_target(batch, self.targets[:, row_indices])

    def get_target_stds(self, batch: Batch) -> Array:
        """Return the standard deviation of the target of each problem in `batch`, as a column broadcastable to (k, 1).

        Solvers measure residuals in this unit. It is 1 for a constant target.
        """
        if self._target_stds is None:
            self._target_stds = np.array([[self._compute_std(target)] for target in self.targets])
        return self.select_by_target(batch, self._target_stds)

    def _compute_std(self, target: Array) -> float:
        centered_target = target - target @ self.weights / self.operator.total_weight
        return float(np.sqrt(centered_target**2 @ self.weights / self.operator.total_weight)) or 1.0

    def _get_moments(self, batch: Batch) -> Array:
        return self.select_by_target(batch, np.atleast_2d(self.moment))

    def _get_target_offsets(self, batch: Batch) -> Array:
        return self.select_by_target(batch, self._target_offsets)

    def compute_residuals(
        self, batch: Batch, coefficients: Array, row_indices: slice | IndexArray = slice(None)
    ) -> Array:
        """Return Gu - y at `row_indices`, for each row u of `coefficients` and its signed target y in `batch`."""
        return self.operator.matmat(coefficients, row_indices) - self.get_signed_targets(batch, row_indices)

    def compute_all_residuals(self, batch: Batch, coefficients: Array) -> Array:
        """Return the residuals of all rows for `batch` at `coefficients`, computed in parallel blocks."""
        return np.hstack(
            get_backend().parallel_map(
                lambda block: self.compute_residuals(batch, coefficients, block), self.operator.row_blocks
            )
        )

    def compute_hessians(self, batch: Batch) -> Array:
        """Return Q for each problem in `batch`, whose smooth terms are ½ uᵀQu - pᵀu. Requires a dense operator."""
        return self.dense_operator.compute_hessians(
            batch.ridge, batch.has_free_bias, include_gram=batch.has_squared_term
        )

    def compute_linear_terms(self, batch: Batch) -> Array:
        """Return p for each problem in `batch`, whose smooth terms are ½ uᵀQu - pᵀu."""
        linear_terms = batch.tilt * self.operator.column_sums
        if batch.has_squared_term:
            linear_terms += batch.sign * self._get_moments(batch)
        if not batch.has_free_bias:
            bias_offsets = batch.shift - batch.sign * self._get_target_offsets(batch)
            linear_terms += batch.ridge * bias_offsets * self.operator.bias_vector
        return linear_terms

    def compute_ridge_rhs(self, batch: Batch, ridges: Array) -> Array:
        """Return the right-hand sides of ridge regressions with the penalties `ridges` on the targets of `batch`.

        These regressions initialize the solvers.
        """
        offset_term = 0 if batch.has_free_bias else ridges * self._get_target_offsets(batch) * self.operator.bias_vector
        return batch.sign * (self._get_moments(batch) - offset_term)

    def compute_penalty_gradient(self, batch: Batch, coefficients: Array) -> Array:
        """Return the gradient of the ridge penalty of each problem of `batch` at its row of `coefficients`."""
        gradient = batch.ridge * coefficients
        gradient[:, -1] = 0
        if not batch.has_free_bias:
            bias_vector = self.operator.bias_vector
            bias_offsets = batch.sign * self._get_target_offsets(batch) - batch.shift
            gradient += batch.ridge * ((coefficients @ bias_vector)[:, None] + bias_offsets) * bias_vector
        return gradient
