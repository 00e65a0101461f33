"""The memory budget of --memory, and the size estimates that all plans share."""

from dataclasses import dataclass, field, replace

from tsvr_cli.backend.memory import COLUMN_METADATA_BYTES, PROCESS_OVERHEAD_BYTES
from tsvr_cli.data.dataset import Dataset
from tsvr_cli.errors import TsvrError
from tsvr_cli.linalg.sparse import is_sparse
from tsvr_cli.text import format_byte_size

DEFAULT_MEMORY_BYTES = 4 * 2**30
SOLVER_VECTOR_COUNT = 16  # with one entry per row: targets, weights, multipliers and similar
DATASET_VECTOR_COUNT = 8  # with one entry per row: a dataset's own vectors, its folds and their predictions
SQUARE_MATRIX_COUNT = 10  # Gram matrices and Cholesky factors that are in memory at the same time


@dataclass(frozen=True)
class MemoryBudget:
    """The limit of --memory, and the part of it that callers have reserved, such as for the data outside a fold."""

    limit_bytes: int = DEFAULT_MEMORY_BYTES
    reserved_bytes: int = field(default=0, repr=False)  # not in the repr, which is part of the key of --cache

    @property
    def available_bytes(self) -> int:
        return self.limit_bytes - self.reserved_bytes

    def reserve(self, byte_count: int) -> MemoryBudget:
        """Return a copy with `byte_count` fewer bytes available."""
        return replace(self, reserved_bytes=self.reserved_bytes + byte_count)

    def check_available(self, required_bytes: int, subject: str, remedy: str = "") -> None:
        """Raise TsvrError if `required_bytes` exceeds the budget.

        `subject` is the plural subject of the message, and `remedy` is its alternative to increasing --memory.
        """
        if required_bytes > self.available_bytes:
            raise TsvrError(
                f"{subject} require about {format_byte_size(required_bytes + self.reserved_bytes)}, but --memory "
                f"allows {format_byte_size(self.limit_bytes)}; increase --memory or "
                f"{remedy or 'use fewer rows or columns'}"
            )


@dataclass(frozen=True)
class DataShape:
    """The dimensions of an encoded feature matrix."""

    row_count: int
    feature_count: int
    nonzero_count: int | None = None  # None if the matrix is dense

    @property
    def is_sparse(self) -> bool:
        return self.nonzero_count is not None

    def with_row_count(self, row_count: int) -> DataShape:
        """Return the shape of a subset of `row_count` rows with the same density."""
        nonzero_count = self.nonzero_count and self.nonzero_count * row_count // self.row_count
        return DataShape(row_count, self.feature_count, nonzero_count)

    def format_size(self) -> str:
        return f"{self.row_count:,} rows of {self.feature_count:,} encoded columns"

    @property
    def matrix_bytes(self) -> int:
        return 8 * self.row_count * self.feature_count if self.nonzero_count is None else 16 * self.nonzero_count

    @property
    def data_bytes(self) -> int:
        """The memory of the process, the raw and the encoded matrix, and the solvers' vectors."""
        vector_bytes = 8 * self.row_count * SOLVER_VECTOR_COUNT
        return (
            PROCESS_OVERHEAD_BYTES + 2 * self.matrix_bytes + vector_bytes + COLUMN_METADATA_BYTES * self.feature_count
        )


def estimate_dataset_bytes(dataset: Dataset) -> int:
    """Return the memory that `dataset` occupies while subsets of it are fitted."""
    return (12 if is_sparse(dataset.features) else 8) * dataset.features.size + 8 * len(dataset) * DATASET_VECTOR_COUNT
