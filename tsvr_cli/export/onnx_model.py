"""Conversion of a fitted model, including its feature encoding, to an ONNX graph in double precision."""

from itertools import pairwise

import numpy as np

from tsvr_cli.arrays import Array, Matrix
from tsvr_cli.backend.threads import split_rows
from tsvr_cli.data.calendar import TIME_EPSILON_DAYS, CalendarEncoder, compute_season_features
from tsvr_cli.data.dataset import Column
from tsvr_cli.errors import TsvrError
from tsvr_cli.export.onnx_graph import DOUBLE, INT64, MAX_INITIALIZER_BYTES, STRING, Graph, Tensor
from tsvr_cli.export.token_lookups import build_boolean_lookup, build_category_lookup, get_missing_sentinels
from tsvr_cli.kernels.feature_maps import Expansion
from tsvr_cli.kernels.kernel import Kernel, KernelComponent
from tsvr_cli.kernels.partition import BlockExpansion, PartitionTree
from tsvr_cli.linalg.sparse import to_dense
from tsvr_cli.model.model import Model, ModelSet
from tsvr_cli.preprocessing.target import MAX_LOG_VALUE
from tsvr_cli.text import format_byte_size

DAYS_PER_400_YEARS, DAYS_PER_100_YEARS, DAYS_PER_4_YEARS = 146_097, 36_524, 1461
LEAP_CYCLE_START_DAY = 11_017  # 2000-03-01 in days since 1970; cycles that start on this date end with their leap day
LANDMARK_BLOCK_SIZE = 1024  # limits the number of columns of the kernel matrix that a runtime holds in memory


def export_onnx(models: ModelSet) -> bytes:
    """Serialize `models` as an ONNX model with one input for each feature column and one output for each target."""
    output_names = [models.format_output_name("prediction", model) for model in models.models]
    graph = Graph([*output_names, *(column.name for model in models.models for column in model.schema.columns)])
    features_by_model = [_encode_features(graph, model) for model in models.models]
    for model, features, output_name in zip(models.models, features_by_model, output_names, strict=True):
        prediction = _evaluate_expansion(features, model.twin_functions) + model.twin_functions.biases.mean()
        prediction = prediction.apply_op("Min", MAX_LOG_VALUE).apply_op("Exp") if model.is_logarithmic else prediction
        if model.envelope:
            trend = features @ model.envelope.trend_coefficients[:, None]
            prediction = prediction.clip(trend + model.envelope.offsets[0], trend + model.envelope.offsets[1])
        graph.add_output(output_name, prediction.clip(*model.prediction_bounds))
    return graph.to_bytes()


def _encode_features(graph: Graph, model: Model) -> Tensor:
    """Declare an input of `graph` for each column of `model`, and return the encoded feature matrix."""
    encoder, columns = model.encoder, model.schema.columns
    input_tensors = [
        graph.add_input(column.name, STRING if column.kind in ("category", "boolean") else DOUBLE) for column in columns
    ]
    blocks = []
    if len(encoder.numeric_indices):
        values = graph.concatenate_columns(
            [_convert_to_numeric(input_tensors[j], columns[j]) for j in encoder.numeric_indices]
        )
        is_number_column = np.array([columns[j].kind == "number" for j in encoder.numeric_indices])
        for sentinel in get_missing_sentinels(model.schema):
            distances = (values - np.where(is_number_column, sentinel, np.nan)).apply_op("Abs")
            values = distances.apply_op("LessOrEqual", 0).select_values(np.nan, values)
        is_missing = values.apply_op("IsNaN")
        blocks.append((is_missing.select_values(encoder.mean, values) - encoder.center) * encoder.scale_factors)
        blocks += (
            [is_missing.to_type(DOUBLE).gather_columns(encoder.missing_indicator_indices)]
            if len(encoder.missing_indicator_indices)
            else []
        )
    for category_encoder in encoder.category_encoders:
        column = columns[category_encoder.column_index]
        table = np.empty((len(column.categories) + 2, category_encoder.feature_count))
        category_encoder.write_features(np.append(np.arange(len(column.categories), dtype=float), [np.nan, -1]), table)
        blocks.append(
            _look_up_tokens(
                input_tensors[category_encoder.column_index], build_category_lookup(column, model.schema), table
            )
        )
    return graph.concatenate_columns(
        [
            *blocks,
            *(
                _encode_calendar(input_tensors[calendar.column_index], calendar)
                for calendar in encoder.calendar_encoders
            ),
        ]
    )


def _look_up_tokens(tokens: Tensor, row_index_by_token: dict[str, int], table: Array) -> Tensor:
    """Return the row of `table` for each of `tokens`. A token absent from `row_index_by_token` maps to the last row."""
    attributes = {
        "keys_strings": list(row_index_by_token),
        "values_int64s": list(row_index_by_token.values()),
        "default_int64": len(table) - 1,
    }
    return tokens.apply_op("LabelEncoder", domain="ai.onnx.ml", **attributes).gather_rows_from(table)


def _convert_to_numeric(values: Tensor, column: Column) -> Tensor:
    """Map the tokens of a Boolean `column` to 0, 1 or NaN. Return the `values` of any other column unchanged."""
    if column.kind != "boolean":
        return values
    return _look_up_tokens(
        values, {token: int(value) for token, value in build_boolean_lookup().items()}, np.array([[0], [1], [np.nan]])
    )


def _encode_calendar(days: Tensor, calendar: CalendarEncoder) -> Tensor:
    """Return the features of `calendar` for `days` since 1970. A NaN date is imputed with the training means."""
    is_missing = days.apply_op("IsNaN")
    times = is_missing.select_values(0, days).clip(-1e9, 1e9) + TIME_EPSILON_DAYS
    day_numbers, blocks = times.apply_op("Floor"), []
    if calendar.has_season:
        table = compute_season_features(LEAP_CYCLE_START_DAY + np.arange(float(DAYS_PER_4_YEARS)))
        day_of_cycle = (day_numbers - LEAP_CYCLE_START_DAY) % DAYS_PER_400_YEARS
        day_of_century = day_of_cycle - (day_of_cycle // DAYS_PER_100_YEARS).apply_op("Min", 3) * DAYS_PER_100_YEARS
        blocks.append((day_of_century % DAYS_PER_4_YEARS).to_type(INT64).gather_rows_from(table))
    if calendar.has_weekday:
        blocks.append(((day_numbers + 3) % 7).to_type(INT64).gather_rows_from(np.eye(7)))
    if calendar.has_hour:
        blocks.append(((times - day_numbers) * 24).apply_op("Floor").to_type(INT64).gather_rows_from(np.eye(24)))
    return is_missing.select_values(calendar.means, days.graph.concatenate_columns(blocks))


def _average_bounds(coefficients: Array) -> Array:
    """Average `coefficients` over the last axis, which indexes the bound functions, and retain that axis."""
    return coefficients.mean(axis=-1, keepdims=True)


def _evaluate_expansion(features: Tensor, expansion: Expansion) -> Tensor:
    """Return the mean of the bound functions of `expansion` at the encoded `features`, excluding the bias."""
    kernel, landmarks = expansion.kernel, expansion.landmarks
    if kernel is None or landmarks is None:
        return features @ _average_bounds(expansion.coefficients)
    if (dense_bytes := 8 * int(np.prod(landmarks.shape))) > MAX_INITIALIZER_BYTES:
        raise TsvrError(
            f"the model's {landmarks.shape[0]:,} landmarks require {format_byte_size(dense_bytes)} as a dense matrix, "
            "which exceeds the ONNX size limit of 2 GB; refit with fewer landmarks, using --landmarks"
        )
    evaluator = _SymbolicKernelEvaluator(features, kernel)
    if expansion.local_expansion:
        return _evaluate_pic_expansion(evaluator, expansion.local_expansion, landmarks)
    total = evaluator.evaluate_additive(
        kernel.compute_additive_features(landmarks).T @ _average_bounds(expansion.coefficients)
    )
    for block in split_rows(landmarks.shape[0], LANDMARK_BLOCK_SIZE):
        kernel_block = evaluator.compute_block(evaluator.left_operands, landmarks[block])
        total += kernel_block @ _average_bounds(expansion.coefficients[block])
    return total


class _SymbolicKernelEvaluator:
    """A builder of the ONNX nodes that evaluate `kernel` between the symbolic `features` and constant rows.

    For each non-additive component, `projections` holds the warped and centered features multiplied by the component's
    metric, and `left_operands` holds the left factor of the matrix product that gives the component's argument.
    """

    def __init__(self, features: Tensor, kernel: Kernel) -> None:
        self.features, self.kernel = features, kernel
        self.non_additive_kernel, self.graph = kernel.without_additive(), features.graph
        self.zeros = features.gather_columns([0]) * 0
        if warp := kernel.warp:
            columns = [features.gather_columns([j]) for j in range(len(warp.blend))]
            for j in np.flatnonzero(warp.blend):
                ranks = _evaluate_linear_spline(columns[j], warp.knots[j], warp.ranks[j])
                columns[j] += (ranks - columns[j]) * warp.blend[j]
            features = self.graph.concatenate_columns(columns)
        centered = features - kernel.origin
        self.projections = [
            centered @ component.metric if component.metric.ndim == 2 else centered * component.metric
            for component in self.non_additive_kernel.components
        ]
        self.left_operands = [
            self._make_left_operand(*pair)
            for pair in zip(self.projections, self.non_additive_kernel.components, strict=True)
        ]

    def _make_left_operand(self, projection: Tensor, component: KernelComponent) -> Tensor:
        """Return `projection`, augmented with its scaled squared norm and a 1 if `component` depends on distance."""
        if not component.is_radial:
            return projection
        return self.graph.concatenate_columns(
            [projection, (projection * projection).sum_columns() * -component.squared_norm_factor, self.zeros + 1]
        )

    def compute_block(self, left_operands: list[Tensor], reference_rows: Matrix) -> Tensor:
        """Return the kernel matrix between `left_operands` and `reference_rows`, excluding the additive component."""
        kernel = self.non_additive_kernel
        right_operands = kernel.make_right_operands(kernel.embed_rows(to_dense(reference_rows)))
        first_term, *remaining_terms = (
            _evaluate_component(left_operand @ right_operand, component)
            for left_operand, right_operand, component in zip(
                left_operands, right_operands, kernel.components, strict=True
            )
        )
        return sum(remaining_terms, first_term)

    def evaluate_additive(self, coefficients: Array) -> Tensor:
        """Return B @ `coefficients`, where B is the additive basis at the features, or zeros if there is no basis."""
        if not (additive := self.kernel.additive_map):
            return self.zeros
        linear_coefficients, splines = additive.combine_basis(coefficients * self.kernel.components[-1].weight ** 0.5)
        linear_term = (self.features.clip(*additive.limits) - additive.center) @ linear_coefficients
        spline_terms = (
            _evaluate_linear_spline(self.features.gather_columns([spline.feature_index]), spline.knots, spline.values)
            for spline in splines
        )
        return sum(spline_terms, linear_term)


def _evaluate_component(products: Tensor, component: KernelComponent) -> Tensor:
    """Return the weighted kernel values of `component`, given the `products` of its left and right operands."""
    if component.kind == "poly":
        values = (products + component.coef0).apply_op("Pow", component.degree)
    elif component.kind == "cauchy":
        return products.graph.add_node("Div", component.weight, products.graph.add_node("Sub", 1, products))
    elif component.kind == "laplace":
        values = products.apply_op("Neg").clip(0, 80**2).apply_op("Sqrt").apply_op("Neg").apply_op("Exp")
    else:
        values = products.clip(-80, 0).apply_op("Exp")
    return values if component.weight == 1 else values * component.weight


def _evaluate_linear_spline(column: Tensor, knots: Array, values: Array) -> Tensor:
    """Evaluate at `column` the linear interpolation of `values` at `knots`, with constant extrapolation.

    The result is a sum of clipped linear functions.
    """
    knots, unique_indices = np.unique(knots, return_index=True)
    values = values[unique_indices].reshape(len(knots), -1)
    return ((column - knots[:-1]) / np.diff(knots)).clip(0, 1) @ np.diff(values, axis=0) + values[0]


def _find_leaf_indices(points: Tensor, tree: PartitionTree, zeros: Tensor) -> Tensor:
    """Return the index of the leaf of `tree` that contains each of `points`, with the shape of `zeros`.

    Leaves are numbered after the internal nodes and have self-loops, so all rows take the same number of steps.
    """
    internal_node_count, leaf_indices = len(tree.thresholds), np.arange(len(tree.thresholds) + 1)
    children = np.vstack(
        [
            np.where(tree.children < 0, internal_node_count - 1 - tree.children, tree.children),
            np.c_[leaf_indices, leaf_indices] + internal_node_count,
        ]
    )
    directions = np.pad(tree.directions, ((0, len(leaf_indices)), (0, 0)))
    thresholds = np.pad(tree.thresholds, (0, len(leaf_indices)))[:, None]
    node_indices, frontier = zeros.to_type(INT64), np.zeros(1, int)
    while frontier.min() < internal_node_count:
        projections = (points * node_indices.gather_rows_from(directions)).sum_columns()
        is_right_child = projections.apply_op("Greater", node_indices.gather_rows_from(thresholds))
        node_indices = is_right_child.select_values(
            node_indices.gather_rows_from(children[:, 1:]), node_indices.gather_rows_from(children[:, :1])
        )
        frontier = np.unique(children[frontier])
    return node_indices - np.array(internal_node_count)


def _evaluate_pic_expansion(
    evaluator: _SymbolicKernelEvaluator, local_sums: BlockExpansion, landmarks: Array
) -> Tensor:
    """Return the PIC kernel expansion `local_sums` at the features of `evaluator`.

    The result is the sum of a term for `landmarks` and a block term. The rows of each block are gathered, evaluated
    against that block's training rows, and scattered to the output.
    """
    graph, kernel = evaluator.graph, evaluator.kernel
    block_indices = _find_leaf_indices(evaluator.projections[0], local_sums.tree, evaluator.zeros)
    blocks = [slice(*bounds) for bounds in pairwise([0, *local_sums.end_indices])]
    landmark_coefficients = _average_bounds(local_sums.landmark_coefficients)[:, :, 0]
    coefficients = _average_bounds(local_sums.coefficients)
    landmark_kernel_matrix = evaluator.compute_block(evaluator.left_operands, landmarks)
    total = (landmark_kernel_matrix * block_indices.gather_rows_from(landmark_coefficients)).sum_columns()
    if kernel.additive_map:
        basis_coefficients = np.hstack(
            [kernel.compute_additive_features(local_sums.features[block]).T @ coefficients[block] for block in blocks]
        )
        total += evaluator.evaluate_additive(
            basis_coefficients + kernel.compute_additive_features(landmarks).T @ landmark_coefficients.T
        ).apply_op("GatherElements", block_indices, axis=1)
    scatter_indices, block_terms, flat_block_indices = [], [], block_indices.apply_op("Squeeze", np.array([1]))
    for block_index, block in enumerate(blocks):
        is_in_block = flat_block_indices.apply_op("Equal", np.array(block_index))
        scatter_indices.append(row_indices := is_in_block.apply_op("NonZero").apply_op("Transpose"))
        left_operands = [row_indices.gather_rows_from(operand) for operand in evaluator.left_operands]
        block_terms.append(evaluator.compute_block(left_operands, local_sums.features[block]) @ coefficients[block])
    return total + evaluator.zeros.apply_op(
        "ScatterND", graph.add_node("Concat", *scatter_indices, axis=0), graph.add_node("Concat", *block_terms, axis=0)
    )
