"""The codecs from which the model schema is composed. Each converts between a value and its JSON representation."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, Protocol

import numpy as np

from tsvr_cli.linalg.sparse import is_sparse, to_sparse

type ArrayList = list[np.ndarray]  # stored separately from the JSON document, which refers to each array by index


class Codec(Protocol):
    """A serializer and deserializer for one type of value."""

    def encode(self, value: Any, arrays: ArrayList) -> Any:
        """Return the JSON representation of `value`, and append the NumPy arrays of `value` to `arrays`."""

    def decode(self, json_value: Any, arrays: ArrayList) -> Any:
        """Reconstruct a value from `json_value`, whose array references are indices into `arrays`."""


class ScalarCodec:
    """A codec that encodes a scalar as the first of `types`, and raises TypeError on decoding a type not in `types`."""

    def __init__(self, *types: type) -> None:
        self.types = types

    def encode(self, value: Any, arrays: ArrayList) -> Any:
        return self.types[0](value)

    def decode(self, json_value: Any, arrays: ArrayList) -> Any:
        if type(json_value) not in self.types:
            raise TypeError(f"expected {self.types[0].__name__}, got {type(json_value).__name__}")
        return json_value


class EnumCodec(ScalarCodec):
    """A codec for a string, which raises ValueError on decoding a string that is not in `choices`."""

    def __init__(self, *choices: str) -> None:
        super().__init__(str)
        self.choices = choices

    def decode(self, json_value: Any, arrays: ArrayList) -> str:
        return self.choices[self.choices.index(json_value)]


class _ArrayCodec:
    """A codec that represents a NumPy array by its index in `arrays`."""

    def encode(self, value: np.ndarray, arrays: ArrayList) -> int:
        arrays.append(value)
        return len(arrays) - 1

    def decode(self, json_value: int, arrays: ArrayList) -> np.ndarray:
        return arrays[json_value]


class _MatrixCodec(_ArrayCodec):
    """A codec that stores a dense matrix as an array, and a sparse one as its three CSR arrays and its column count."""

    def encode(self, value: Any, arrays: ArrayList) -> Any:
        if not is_sparse(value):
            return super().encode(value, arrays)
        return {
            "width": value.shape[1],
            "parts": [ARRAY_CODEC.encode(array, arrays) for array in (value.data, value.indices, value.indptr)],
        }

    def decode(self, json_value: Any, arrays: ArrayList) -> Any:
        if not isinstance(json_value, dict):
            return super().decode(json_value, arrays)
        csr_arrays = tuple(arrays[index] for index in json_value["parts"])
        matrix = to_sparse(csr_arrays, shape=(len(csr_arrays[2]) - 1, json_value["width"]))
        matrix.check_format(full_check=True)  # SciPy's matrix products do not check the bounds of the indices
        return matrix


class _ContainerCodec:
    """The base class of codecs that delegate each element to the codec `item`."""

    def __init__(self, item: Codec) -> None:
        self.item = item


class OptionalCodec(_ContainerCodec):
    """A codec for a value that can be None."""

    def encode(self, value: Any, arrays: ArrayList) -> Any:
        return None if value is None else self.item.encode(value, arrays)

    def decode(self, json_value: Any, arrays: ArrayList) -> Any:
        return None if json_value is None else self.item.decode(json_value, arrays)


class TupleCodec(_ContainerCodec):
    """A codec that encodes a sequence as a JSON list, and decodes it as a tuple."""

    def encode(self, value: Any, arrays: ArrayList) -> list[Any]:
        return [self.item.encode(element, arrays) for element in value]

    def decode(self, json_value: Any, arrays: ArrayList) -> tuple[Any, ...]:
        return tuple(self.item.decode(element, arrays) for element in json_value)


class DictCodec(_ContainerCodec):
    """A codec for a dictionary with string keys."""

    def encode(self, value: Any, arrays: ArrayList) -> dict[str, Any]:
        return {key: self.item.encode(element, arrays) for key, element in value.items()}

    def decode(self, json_value: Any, arrays: ArrayList) -> dict[str, Any]:
        return {key: self.item.decode(element, arrays) for key, element in json_value.items()}


class StructCodec:
    """A codec for an object that `factory` constructs from keyword arguments.

    `fields` maps each attribute name, which is also the keyword of `factory`, to its key in the file and its codec.
    """

    def __init__(self, factory: Callable[..., Any], /, **fields: tuple[str, Codec]) -> None:
        self.factory, self.fields = factory, fields

    def encode(self, value: Any, arrays: ArrayList) -> dict[str, Any]:
        return {key: codec.encode(getattr(value, attribute), arrays) for attribute, (key, codec) in self.fields.items()}

    def decode(self, json_value: Any, arrays: ArrayList) -> Any:
        arguments = {
            attribute: codec.decode(json_value[key], arrays) for attribute, (key, codec) in self.fields.items()
        }
        return self.factory(**arguments)


class ColumnarCodec(StructCodec):
    """A codec for a sequence of objects, which stores each field as one dictionary-encoded list.

    The encoding is compact because it stores each distinct value once: a schema can describe a million columns.
    """

    def encode(self, value: Any, arrays: ArrayList) -> dict[str, Any]:
        json_value = {}
        for attribute, (key, codec) in self.fields.items():
            value_codes: dict[Any, int] = {}
            codes = [value_codes.setdefault(element, len(value_codes)) for element in map(attrgetter(attribute), value)]
            json_value[key] = {"values": [codec.encode(element, arrays) for element in value_codes], "which": codes}
        return json_value

    def decode(self, json_value: Any, arrays: ArrayList) -> tuple[Any, ...]:
        field_values = []
        for key, codec in self.fields.values():
            unique_values = [codec.decode(element, arrays) for element in json_value[key]["values"]]
            field_values.append([unique_values[code] for code in json_value[key]["which"]])
        return tuple(
            self.factory(**dict(zip(self.fields, record, strict=True))) for record in zip(*field_values, strict=True)
        )


STRING_CODEC = ScalarCodec(str)
INTEGER_CODEC = ScalarCodec(int)
BOOLEAN_CODEC = ScalarCodec(bool)
FLOAT_CODEC = ScalarCodec(float, int)
ARRAY_CODEC = _ArrayCodec()
MATRIX_CODEC = _MatrixCodec()
