"""Partitioning of rows into blocks of neighbors, and blockwise prediction, for the PIC approximation.

The partially independent conditional (PIC) approximation uses the exact kernel within a block, and the Nyström
approximation between blocks.
"""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.backend.base import get_backend
from tsvr_cli.backend.threads import split_rows
from tsvr_cli.kernels.kernel import Kernel

PREDICTION_BATCH_ROWS = 512
# Any direction of high variance is adequate for a split, so the principal direction is only approximated.
MAX_DIRECTION_SAMPLE_ROWS, POWER_ITERATION_COUNT = 500, 8


@dataclass(frozen=True)
class PartitionTree:
    """A binary space partitioning tree whose leaves are blocks.

    Node i assigns a point x to `children[i, 1]` if x @ directions[i] > thresholds[i], and otherwise to
    `children[i, 0]`. A negative child c is the leaf with block index -1 - c.
    """

    directions: Array
    thresholds: Array
    children: IndexArray

    def assign_blocks(self, points: Array) -> IndexArray:
        """Return the index of the block that contains each row of `points`."""
        node_indices = np.full(len(points), 0 if len(self.thresholds) else -1)
        while len(active_indices := np.flatnonzero(node_indices >= 0)):
            active_nodes = node_indices[active_indices]
            is_above = np.vecdot(points[active_indices], self.directions[active_nodes]) > self.thresholds[active_nodes]
            node_indices[active_indices] = self.children[active_nodes, is_above.astype(np.intp)]
        return -1 - node_indices


def partition_into_blocks(points: Array, max_block_size: int) -> tuple[PartitionTree, list[IndexArray]]:
    """Bisect `points` recursively along their principal direction, into balanced blocks of at most `max_block_size`.

    Return the tree and the sorted row indices of each block.
    """
    blocks: list[IndexArray] = []
    block_count = -(-len(points) // max_block_size)
    node_count = block_count - 1
    tree = PartitionTree(
        np.empty((node_count, points.shape[1])), np.empty(node_count), np.empty((node_count, 2), np.intp)
    )
    _build_subtree(tree, blocks, points, np.arange(len(points)), block_count, 0)
    return tree, blocks


def _build_subtree(
    tree: PartitionTree,
    blocks: list[IndexArray],
    points: Array,
    row_indices: IndexArray,
    block_count: int,
    node_index: int,
) -> int:
    """Split the rows `row_indices` of `points` into `block_count` blocks and append them to `blocks`.

    The nodes of `tree` are filled from `node_index` on. Return the root of the subtree, encoded as in `tree.children`.
    """
    if block_count == 1:
        blocks.append(np.sort(row_indices))
        return -len(blocks)
    sample_indices = row_indices[:: 1 + len(row_indices) // MAX_DIRECTION_SAMPLE_ROWS]
    tree.directions[node_index] = _estimate_principal_direction(points[sample_indices])
    projections, left_block_count = points[row_indices] @ tree.directions[node_index], block_count // 2
    split_index = len(row_indices) * left_block_count // block_count
    order = np.argpartition(projections, split_index)
    tree.thresholds[node_index] = (projections[order[:split_index]].max() + projections[order[split_index]]) / 2
    left_indices, right_indices = row_indices[order[:split_index]], row_indices[order[split_index:]]
    tree.children[node_index, 0] = _build_subtree(tree, blocks, points, left_indices, left_block_count, node_index + 1)
    tree.children[node_index, 1] = _build_subtree(
        tree, blocks, points, right_indices, block_count - left_block_count, node_index + left_block_count
    )
    return node_index


def _estimate_principal_direction(points: Array) -> Array:
    """Approximate the first principal axis of `points` by power iteration. The result has norm 1, or is zero."""
    centered = points - points.mean(axis=0)
    direction = np.sign(centered @ centered[np.vecdot(centered, centered).argmax()]) @ centered
    for _ in range(POWER_ITERATION_COUNT):
        direction = (centered @ (direction / (np.linalg.norm(direction) or 1))) @ centered
    return direction / (np.linalg.norm(direction) or 1)


@dataclass(frozen=True)
class BlockExpansion:
    """A kernel expansion for each block, over the training rows of that block and over the shared landmarks."""

    tree: PartitionTree
    features: Array  # the encoded training rows, ordered by block
    end_indices: IndexArray  # the exclusive end index of each block in `features`
    coefficients: Array  # shape (len(features), output_count)
    landmark_coefficients: Array  # shape (block_count, landmark_count, output_count)
    _operand_cache: dict[int, tuple[list[Array], Array]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def __call__(self, kernel: Kernel, landmarks: Array, features: Array) -> Array:
        """Evaluate each row of `features` with the expansion of its block. Return shape (row_count, output_count).

        The expansions use `kernel` and share the `landmarks`.
        """
        implicit_kernel, predictions = kernel.without_additive(), np.empty((len(features), self.coefficients.shape[1]))
        landmark_operands = implicit_kernel.make_right_operands(implicit_kernel.embed_rows(landmarks))
        landmark_additive_features = kernel.compute_additive_features(landmarks)
        embeddings = implicit_kernel.embed_rows(features)
        block_indices = self.tree.assign_blocks(implicit_kernel.get_coordinates(embeddings))
        order = np.argsort(block_indices, kind="stable")
        embeddings, block_indices = [embedding[order] for embedding in embeddings], block_indices[order]

        def get_block_operands(block_index: int, training_slice: slice) -> tuple[list[Array], Array]:
            if block_index not in self._operand_cache:  # cached, because streamed batches reuse the same blocks
                additive_coefficients = (
                    kernel.compute_additive_features(self.features[training_slice]).T
                    @ self.coefficients[training_slice]
                    + landmark_additive_features.T @ self.landmark_coefficients[block_index]
                )
                right_operands = implicit_kernel.make_right_operands(
                    implicit_kernel.embed_rows(self.features[training_slice])
                )
                self._operand_cache[block_index] = right_operands, additive_coefficients
            return self._operand_cache[block_index]

        def predict_batch(batch: slice) -> None:
            landmark_kernel_values = implicit_kernel.compute_block(embeddings, batch, landmark_operands)
            additive_features = kernel.compute_additive_features(features[order[batch]])
            unique_indices, start_indices = np.unique(block_indices[batch], return_index=True)
            row_ranges = pairwise([*start_indices, len(additive_features)])
            for block_index, (start, stop) in zip(unique_indices.tolist(), row_ranges, strict=True):
                training_slice = slice(
                    self.end_indices[block_index - 1] if block_index else 0, self.end_indices[block_index]
                )
                query_slice = slice(batch.start + start, batch.start + stop)
                right_operands, additive_coefficients = get_block_operands(block_index, training_slice)
                predictions[order[query_slice]] = (
                    implicit_kernel.compute_block(embeddings, query_slice, right_operands)
                    @ self.coefficients[training_slice]
                    + landmark_kernel_values[start:stop] @ self.landmark_coefficients[block_index]
                    + additive_features[start:stop] @ additive_coefficients
                )

        get_backend().run_blocks(predict_batch, split_rows(len(features), PREDICTION_BATCH_ROWS))
        return predictions
