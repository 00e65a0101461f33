"""The plan of a kernel fit with --device: whether the kernel matrix is stored, and the size of its preconditioner."""

from dataclasses import dataclass
from math import isqrt

from tsvr_cli.backend.device import SUBSTITUTION_BLOCK_ROWS, DeviceBackend
from tsvr_cli.backend.registry import open_device_backend
from tsvr_cli.errors import TsvrError
from tsvr_cli.kernels.device_maps import MAX_SKETCH_FRACTION, DeviceLayout
from tsvr_cli.kernels.learned.basis import choose_knot_budget
from tsvr_cli.kernels.nystrom import SINGLE_PRECISION_ERROR
from tsvr_cli.linalg.operator import MAX_CACHED_FACTORIZATIONS
from tsvr_cli.selection.splits import DEFAULT_FOLD_COUNT
from tsvr_cli.text import format_byte_size
from tsvr_cli.training.config import FitConfig
from tsvr_cli.training.kernel_plan import (
    SCORING_SKETCH_ROWS,
    SEARCH_SKETCH_ROWS,
    count_sufficient_folds,
    estimate_evaluator_bytes,
    estimate_learning_bytes,
)
from tsvr_cli.training.memory import DataShape

USABLE_MEMORY_FRACTION = 0.9  # the remainder is for fragmentation and the workspaces of libraries
TEMPORARY_TILE_COUNT = 6  # tiles of kernel values that exist at the same time
# Of the preconditioner. With these, building it costs about as much as a few products with the kernel matrix.
MAX_LANDMARKS, MIN_LANDMARKS, ROWS_PER_LANDMARK = 8192, 256, 12


@dataclass(frozen=True)
class DevicePlan:
    """The plan of an exact kernel fit on a GPU. Only `make_layout` requires the GPU, which a Dask client may lack."""

    shape: DataShape
    config: FitConfig
    ridge: float  # relative to a row of weight 1

    def estimate_peak_bytes(self) -> int:
        """Return the peak memory on the host, or raise TsvrError if the data is sparse or exceeds the budget."""
        shape, config = self.shape, self.config
        if shape.is_sparse:
            raise TsvrError(f"--device {config.device} does not support sparse features; omit --device")
        learning_bytes = shape.data_bytes + estimate_learning_bytes(shape) if config.kernel.learn_kernel else 0
        peak_bytes = max(learning_bytes, estimate_evaluator_bytes(shape, config, 8) + 2 * shape.matrix_bytes)
        config.memory.check_available(peak_bytes, shape.format_size())
        return peak_bytes

    def make_layout(self) -> DeviceLayout:
        """Return the fastest layout that fits in the memory of the GPU, or raise TsvrError if none does."""
        backend, row_count = open_device_backend(), self.shape.row_count
        memory_bytes = int(USABLE_MEMORY_FRACTION * backend.get_memory_bytes())
        available_bytes = memory_bytes - self._estimate_operand_bytes(backend)
        if self._estimate_stored_bytes() <= available_bytes:
            is_sketched = MAX_SKETCH_FRACTION * row_count > SEARCH_SKETCH_ROWS
            return DeviceLayout(backend, True, 1 if is_sketched else MAX_CACHED_FACTORIZATIONS)
        is_single_precision = (
            self.config.kernel.is_bounded and self.ridge / 10 > SINGLE_PRECISION_ERROR
        )  # as for CPU tiles
        # The sketch of the search may take up to half of the memory.
        sketch_rows = min(SEARCH_SKETCH_ROWS, isqrt(max(available_bytes, 0) // (16 * self._sketch_matrix_count)))
        available_bytes -= 8 * self._sketch_matrix_count * sketch_rows**2
        min_landmarks = min(MIN_LANDMARKS, row_count)
        landmark_count = max(min(MAX_LANDMARKS, row_count // ROWS_PER_LANDMARK), min_landmarks)
        while (
            required_bytes := self._estimate_preconditioner_bytes(landmark_count, is_single_precision)
        ) > available_bytes:
            if landmark_count == min_landmarks:
                total_bytes = (required_bytes + memory_bytes - available_bytes) / USABLE_MEMORY_FRACTION
                raise TsvrError(
                    f"{self.shape.format_size()} require about {format_byte_size(total_bytes)} of GPU memory, but "
                    f"{format_byte_size(backend.get_memory_bytes())} is available; use fewer rows, or omit --device to "
                    "approximate the kernel on the CPU"
                )
            landmark_count = max(landmark_count * 7 // 8, min_landmarks)
        return DeviceLayout(backend, False, 1, is_single_precision, landmark_count, landmark_count // 2, sketch_rows)

    @property
    def _fold_count(self) -> int:
        """The number of folds that a search holds at once. Leave-one-out least squares has a closed form."""
        config, row_count = self.config, self.shape.row_count
        if config.folds == "loo":
            return 1 if config.algorithm.is_least_squares else row_count
        if config.folds or config.repeat_count > 1:
            return (config.folds or DEFAULT_FOLD_COUNT) * config.repeat_count
        return count_sufficient_folds(DEFAULT_FOLD_COUNT, row_count)

    @property
    def _sketch_matrix_count(self) -> int:
        """The memory of a search, in kernel matrices: the matrix, its cached factors, and those of the folds.

        With the inverses of its diagonal blocks, a factor of a sketch takes 1.5 matrices, and that of a fold about 1.
        """
        return 1 + MAX_CACHED_FACTORIZATIONS * (3 + 2 * self._fold_count) // 2

    @property
    def _factor_count(self) -> int:
        """The peak number of factorizations: one for each bound function, plus one during an ADMM refactorization."""
        return 2 if self.config.algorithm.is_least_squares else 3

    def _estimate_operand_bytes(self, backend: DeviceBackend) -> int:
        """Return the memory on `backend` of the kernel's operands, its additive features and temporary tiles."""
        row_count, feature_count, is_learned = (
            self.shape.row_count,
            self.shape.feature_count,
            self.config.kernel.learn_kernel is not None,
        )
        column_count = 5 * (feature_count + 2) + (feature_count + choose_knot_budget(row_count) if is_learned else 0)
        return 8 * (row_count * column_count + TEMPORARY_TILE_COUNT * min(backend.max_block_elements, row_count**2))

    def _estimate_stored_bytes(self) -> int:
        """Return the memory of the stored matrix, its factors, the search, and the folds that score its result."""
        row_count = self.shape.row_count
        search_rows, scoring_rows = (
            sketch_rows if sketch_rows < MAX_SKETCH_FRACTION * row_count else row_count
            for sketch_rows in (SEARCH_SKETCH_ROWS, SCORING_SKETCH_ROWS)
        )
        has_scoring_sketch = scoring_rows < row_count and not self.config.algorithm.is_least_squares
        # The factors of the first fold are freed before the final solve allocates its own.
        scoring_matrix_count = has_scoring_sketch + self._factor_count * (self._fold_count - 1)
        search_elements = self._sketch_matrix_count * search_rows**2 + scoring_matrix_count * scoring_rows**2
        factor_elements = row_count * (row_count + min(row_count, SUBSTITUTION_BLOCK_ROWS))
        return 8 * (row_count**2 + self._factor_count * factor_elements + search_elements)

    def _estimate_preconditioner_bytes(self, landmark_count: int, is_single_precision: bool) -> int:
        """Return the memory of a PIC approximation with `landmark_count` landmarks, and of its factorizations.

        With `is_single_precision`, its features and blocks take 4 bytes for each entry.
        """
        factor_count = self._factor_count + self._fold_count - 1
        row_elements = landmark_count + (1 + factor_count) * (landmark_count // 2)
        square_bytes = 8 * (4 + 2 * factor_count) * landmark_count**2
        return (4 if is_single_precision else 8) * self.shape.row_count * row_elements + square_bytes


def check_device_memory(shape: DataShape, config: FitConfig) -> None:
    """Raise TsvrError if `config` uses a GPU, and a fit on data of `shape` exceeds its memory."""
    if config.uses_gpu:
        DevicePlan(shape, config, ridge=1.0).make_layout()
