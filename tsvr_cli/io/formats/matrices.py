"""Read NumPy (.npy, .npz), SciPy sparse (.npz) and MATLAB (.mat) files."""

import math
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np

from tsvr_cli.arrays import Matrix
from tsvr_cli.backend.memory import COLUMN_METADATA_BYTES
from tsvr_cli.data.dataset import Schema, should_remain_sparse
from tsvr_cli.errors import TsvrError
from tsvr_cli.io.formats.in_memory import make_in_memory_table
from tsvr_cli.io.formats.source import wrap_parser_errors
from tsvr_cli.io.options import ReadOptions
from tsvr_cli.io.parsing.table import NameResolver, RawTable, check_column_count, check_memory_limit
from tsvr_cli.io.parsing.tokens import quote_text
from tsvr_cli.linalg.sparse import concatenate_matrices, is_sparse, to_sparse
from tsvr_cli.text import escape_control_characters, format_list

NON_NUMERIC_MATLAB_CLASSES = ("cell", "struct", "char", "object", "function")
SPARSE_ARCHIVE_KEYS = {"format", "shape", "data"}  # written by scipy.sparse.save_npz for every sparse format
SPARSE_ENTRY_BYTES = 48  # covers the loaded entry, its copy in CSR format, and its copy in the feature matrix

type Shape = tuple[int, ...]


def open_npy(stream: BinaryIO, options: ReadOptions) -> RawTable:
    """Open the .npy file in `stream` after checking its declared size against `options.memory`.

    A vector is a single column.
    """
    with wrap_parser_errors("a NumPy array"):
        is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        check_memory_limit(math.prod(shape) * max(dtype.itemsize, 8), options.memory)
        stream.seek(0)
        array = np.load(stream, allow_pickle=False)
    return make_in_memory_table(array[:, None] if array.ndim == 1 and not array.dtype.names else array, "NumPy")


def open_npz(stream: BinaryIO, options: ReadOptions, schema: Schema | None) -> RawTable:
    """Open the .npz file in `stream`, which contains either named NumPy arrays or one SciPy sparse matrix.

    `options.sheet` selects the arrays. `schema` is the model's schema for prediction, and None for training.
    """
    with wrap_parser_errors("a NumPy archive"):
        with np.load(stream, allow_pickle=False) as archive:
            arrays = None if SPARSE_ARCHIVE_KEYS.issubset(archive) else dict(archive)
        if arrays is None:
            from scipy.sparse import load_npz

            stream.seek(0)
            matrix = load_npz(stream)
            return _make_table({"matrix": matrix.shape}, lambda _: matrix, options, schema, "SciPy sparse")
        # A vector of strings, such as feature names, is a column only if --sheet selects it.
        shapes = {
            name: array.shape
            for name, array in arrays.items()
            if options.sheet or array.ndim != 1 or array.dtype.kind not in "SU"
        }
        return _make_table(shapes, arrays.__getitem__, options, schema, "NumPy")


def is_mat4(head: bytes) -> bool:
    """Return whether `head` is the start of a version 4 MAT-file.

    This version has no signature. It starts with five small integers and the NUL-terminated name of the first matrix.
    """
    for byte_order in "<>" if len(head) > 21 else "":
        type_code, row_count, column_count, complex_flag, name_length = np.frombuffer(
            head, f"{byte_order}i4", 5
        ).tolist()
        if (
            0 <= type_code < 1053
            and min(row_count, column_count) > 0
            and complex_flag in (0, 1)
            and 1 < name_length < 65
        ):
            return head[20 : 20 + name_length].find(b"\0") == name_length - 1
    return False


def open_mat(stream: BinaryIO, options: ReadOptions, schema: Schema | None) -> RawTable:
    """Open the MAT-file of version 7 or older in `stream`, loading only the selected variables.

    `options.sheet` selects the variables. `schema` is the model's schema for prediction, and None for training.
    """
    from scipy.io.matlab import loadmat, matfile_version, varmats_from_mat, whosmat

    shapes: dict[str, Shape] = {}
    variables: dict[str, tuple[BinaryIO, str]] = {}
    has_objects = False

    def load_variable(name: str) -> Matrix:
        variable_stream, matlab_class = variables[name]
        if matlab_class not in ("sparse", "logical"):  # a logical matrix can also be sparse
            check_memory_limit(8 * math.prod(shapes[name]), options.memory)
        return loadmat(variable_stream, variable_names=[name], spmatrix=False)[name]

    with wrap_parser_errors("a MATLAB file of version 7 or older"):
        version = matfile_version(stream)[0]
        if version == 2:
            raise TsvrError("MATLAB 7.3 files are not supported. In MATLAB, save the data with -v7, or use writetable.")
        variable_streams: Any = varmats_from_mat(stream) if version else [("all", stream)]
        for _, variable_stream in variable_streams:
            try:
                descriptors = whosmat(variable_stream)
            except TypeError:  # tables, strings and dates are opaque objects, which have no shape
                has_objects = True
                continue
            for name, shape, matlab_class in descriptors:
                if matlab_class not in NON_NUMERIC_MATLAB_CLASSES and name != "__function_workspace__":
                    shapes[name], variables[name] = tuple(map(int, shape)), (variable_stream, matlab_class)
        if has_objects and not any(math.prod(shape) > 1 for shape in shapes.values()):
            raise TsvrError(
                "the file contains a table or another object that only MATLAB can read. Export it with writetable."
            )
        return _make_table(shapes, load_variable, options, schema, "MATLAB")


def _make_table(
    shapes: dict[str, Shape],
    load_variable: Callable[[str], Matrix],
    options: ReadOptions,
    schema: Schema | None,
    format_name: str,
) -> RawTable:
    """Load the selected variables with `load_variable` and stack them horizontally into a table of `format_name`.

    `shapes` maps each variable name to its shape, and `options.sheet` selects among the names. The model's `schema`
    determines whether a single 1 x n matrix is a row. The result can be sparse if any variable is sparse.
    """
    selected_shapes = _select_variables(shapes, options.sheet, schema)
    row_count = next(iter(selected_shapes.values()))[0]
    column_count = sum(shape[1] for shape in selected_shapes.values())
    check_column_count(column_count)
    overhead_bytes = COLUMN_METADATA_BYTES * column_count + SPARSE_ENTRY_BYTES * row_count
    check_memory_limit(overhead_bytes, options.memory)
    arrays = [_check_matrix(name, load_variable(name)).reshape(shape) for name, shape in selected_shapes.items()]
    entry_count = sum(array.size for array in arrays)  # the size of a sparse array is its number of stored entries
    is_result_sparse = any(map(is_sparse, arrays)) and should_remain_sparse((row_count, column_count), entry_count)
    check_memory_limit(
        overhead_bytes + SPARSE_ENTRY_BYTES * entry_count if is_result_sparse else 8 * row_count * column_count,
        options.memory,
    )
    if is_result_sparse:
        matrix = concatenate_matrices([to_sparse(array, dtype=float) for array in arrays], axis=1)
        matrix.sum_duplicates()
        return make_in_memory_table(matrix, format_name)
    arrays = [array.toarray() if is_sparse(array) else array for array in arrays]
    return make_in_memory_table(np.hstack(arrays) if arrays[1:] else arrays[0], format_name)


def _select_variables(shapes: dict[str, Shape], requested_names: str | None, schema: Schema | None) -> dict[str, Shape]:
    """Return the variables of `shapes` to load, in column order, each with the shape that it has in the table.

    Without `requested_names`, the file must contain either one variable, or one matrix X and one vector y. The model's
    `schema` determines whether a single 1 x n matrix is a row.
    """
    names = [name for name, shape in shapes.items() if math.prod(shape) > 1]
    if requested_names is not None:
        names = [
            names[index] for index in NameResolver(names, "variable").resolve_selectors("--sheet", [requested_names])
        ]
    selected_shapes = {name: shapes[name] for name in names}
    # A vector is a column, except that a single 1 x n matrix is a row if the model has several features.
    if not (schema and len(schema.columns) > 1 and len(names) == 1 and len(shapes[names[0]]) == 2):
        selected_shapes |= {
            name: (max(shape), 1) for name, shape in selected_shapes.items() if math.prod(shape) == max(shape)
        }
    if requested_names is None:
        selected_shapes = dict(sorted(selected_shapes.items(), key=lambda item: item[1][1] == 1))
    row_counts = {shape[0] for shape in selected_shapes.values()}
    is_matrix_and_vector = [shape[1] > 1 for shape in selected_shapes.values()] == [True, False]
    if len(row_counts) != 1 or not (requested_names or is_matrix_and_vector or len(names) == 1):
        if not names:
            raise TsvrError("the file contains no matrix.")
        raise TsvrError(
            f"the variables {escape_control_characters(format_list(names))} do not form one table. Use --sheet to "
            "select one matrix, or several with the same number of rows."
        )
    return selected_shapes


def _check_matrix(name: str, matrix: Matrix) -> Matrix:
    """Return `matrix`, the variable `name`, after checking that it is not complex and any sparse indices are valid."""
    if matrix.dtype.kind == "c":
        raise TsvrError(f"variable {quote_text(name)} is complex, but regression requires real numbers.")
    if hasattr(matrix, "check_format"):  # SciPy's loaders do not check that the indices are within the shape
        matrix.check_format(full_check=True)
    return matrix
