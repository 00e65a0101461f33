"""A builder of ONNX graphs, in which arithmetic on symbolic tensors appends nodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tsvr_cli import __version__
from tsvr_cli.errors import TsvrError
from tsvr_cli.text import format_byte_size

DOUBLE, INT64, STRING = TensorProto.DOUBLE, TensorProto.INT64, TensorProto.STRING
OPSET_VERSIONS, IR_VERSION = {"": 17, "ai.onnx.ml": 3}, 8  # the 2022 versions, which runtimes widely support
MAX_INITIALIZER_BYTES = 2**31 - 2**24  # protobuf's message size limit, minus a margin for the nodes


@dataclass(frozen=True)
class Tensor:
    """A symbolic tensor in `graph`. Each operation appends nodes to `graph` and returns the output tensor."""

    graph: Graph
    name: str

    __array_ufunc__ = None  # prevents numpy from handling `array + tensor` element by element

    def apply_op(self, op_type: str, *operands: Any, **attributes: Any) -> Tensor:
        """Apply the ONNX operator `op_type`, with this tensor as its first input and `operands` as the remainder."""
        return self.graph.add_node(op_type, self, *operands, **attributes)

    def __add__(self, other: Any) -> Tensor:
        return self.apply_op("Add", other)

    def __sub__(self, other: Any) -> Tensor:
        return self.apply_op("Sub", other)

    def __mul__(self, other: Any) -> Tensor:
        return self.apply_op("Mul", other)

    def __truediv__(self, other: Any) -> Tensor:
        return self.apply_op("Div", other)

    def __matmul__(self, other: Any) -> Tensor:
        # MatMul is avoided because onnxruntime fuses it with an adjacent scalar, which it stores in single precision.
        return self.apply_op("Gemm", other)

    def __floordiv__(self, other: float) -> Tensor:
        return (self / other).apply_op("Floor")

    def __mod__(self, other: float) -> Tensor:
        return self - self // other * other

    def clip(self, lower_bound: Any, upper_bound: Any) -> Tensor:
        return self.apply_op("Max", lower_bound).apply_op("Min", upper_bound)

    def select_values(self, true_values: Any, false_values: Any) -> Tensor:
        """Return `true_values` where this Boolean tensor is true and `false_values` elsewhere, like `np.where`."""
        return self.apply_op("Where", true_values, false_values)

    def to_type(self, element_type: int) -> Tensor:
        return self.apply_op("Cast", to=element_type)

    def gather_columns(self, column_indices: Any) -> Tensor:
        return self.apply_op("Gather", np.asarray(column_indices, np.int64), axis=1)

    def sum_columns(self) -> Tensor:
        """Return the sum over axis 1, with shape (row_count, 1)."""
        return self.apply_op("ReduceSum", np.array([1]))

    def gather_rows_from(self, table: Any) -> Tensor:
        """Return the rows of `table` at the indices in this tensor, which has shape (row_count, 1)."""
        return self.graph.add_node("Gather", table, self.apply_op("Squeeze", np.array([1])), axis=0)


class Graph:
    """An ONNX graph under construction.

    Generated tensor names have more leading underscores than any of `reserved_names`, so the two cannot collide.
    """

    def __init__(self, reserved_names: Sequence[str]) -> None:
        self._name_prefix = "_" * (1 + max(len(name) - len(name.lstrip("_")) for name in reserved_names))
        self._inputs: dict[str, Any] = {}
        self._nodes: list[Any] = []
        self._initializers: dict[tuple[Any, ...], Any] = {}
        self._outputs: list[Any] = []

    def add_input(self, name: str, element_type: int) -> Tensor:
        """Declare the input `name`, with `element_type` and shape (row_count, 1).

        Raise TsvrError if `name` is already declared with another type.
        """
        value_info = self._inputs.setdefault(name, helper.make_tensor_value_info(name, element_type, ["rows", 1]))
        if value_info.type.tensor_type.elem_type != element_type:
            raise TsvrError(
                f"column {name!r} is numeric for one target and categorical for another, but an ONNX input has one "
                "type; export each target separately with --target"
            )
        return Tensor(self, name)

    def add_output(self, name: str, tensor: Tensor) -> None:
        """Declare `tensor` as the output `name`, appending underscores to `name` until it differs from every input."""
        while name in self._inputs:
            name += "_"
        self._nodes.append(helper.make_node("Identity", [tensor.name], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, DOUBLE, ["rows", 1]))

    def add_node(self, op_type: str, *operands: Any, **attributes: Any) -> Tensor:
        """Append an `op_type` node and return its output. Each of `operands` is a Tensor, an array or a scalar."""
        input_names = [self._register_operand(operand) for operand in operands]
        output_name = f"{self._name_prefix}{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, input_names, [output_name], **attributes))
        return Tensor(self, output_name)

    def concatenate_columns(self, tensors: Sequence[Tensor]) -> Tensor:
        return self.add_node("Concat", *tensors, axis=1)

    def _register_operand(self, operand: Any) -> str:
        """Return the tensor name of `operand`, adding an initializer if `operand` is a new constant.

        Integer arrays are stored as int64. All other constants, including Python integers, are stored as doubles.
        """
        if isinstance(operand, Tensor):
            return operand.name
        array = np.asarray(operand)
        array = array.astype(np.int64 if isinstance(operand, np.ndarray) and array.dtype.kind in "iu" else float)
        key = array.dtype.kind, array.shape, array.tobytes()
        if key not in self._initializers:
            self._initializers[key] = numpy_helper.from_array(array, f"{self._name_prefix}c{len(self._initializers)}")
        return str(self._initializers[key].name)

    def to_bytes(self) -> bytes:
        """Serialize the graph as an ONNX model. Raise TsvrError if its constants exceed `MAX_INITIALIZER_BYTES`."""
        if (size_bytes := sum(len(key[-1]) for key in self._initializers)) > MAX_INITIALIZER_BYTES:
            raise TsvrError(
                f"the exported model requires {format_byte_size(size_bytes)}, which exceeds the ONNX size limit of 2 "
                "GB; refit with fewer landmarks, for example --landmarks 2000"
            )
        inputs, initializers = list(self._inputs.values()), list(self._initializers.values())
        model = helper.make_model(
            helper.make_graph(self._nodes, "tsvr", inputs, self._outputs, initializers),
            opset_imports=[helper.make_opsetid(*opset) for opset in OPSET_VERSIONS.items()],
            ir_version=IR_VERSION,
            producer_name="tsvr",
            producer_version=__version__,
        )
        return bytes(model.SerializeToString())
