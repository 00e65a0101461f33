"""The PyTorch backend, which adds the in-place and triangular operations that the array API standard lacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from array_api_compat import torch as torch_namespace

from tsvr_cli.arrays import Array, DeviceArray
from tsvr_cli.backend.device import DeviceBackend
from tsvr_cli.errors import TsvrError


class TorchBackend(DeviceBackend):
    """A backend of PyTorch tensors on `device`."""

    def __init__(self, device: str) -> None:
        super().__init__(torch_namespace, torch.device(device))
        self.supports_triton = self.device.type == "cuda" and find_spec("triton") is not None
        # PyTorch loads its linear algebra library on first use, which is not thread-safe.
        self.invert_triangular(self.factorize_in_place(torch.eye(2, dtype=torch.float64, device=self.device)))

    @classmethod
    def from_cuda(cls) -> TorchBackend:
        """Return the backend of the current CUDA device, or raise TsvrError if there is none."""
        if not torch.backends.cuda.is_built():
            raise TsvrError("--device cuda requires a CUDA build of PyTorch, but the installed build is CPU-only")
        if not torch.cuda.is_available():
            raise TsvrError(
                "--device cuda found no usable NVIDIA GPU; check the driver with nvidia-smi, or omit --device"
            )
        return cls(f"cuda:{torch.cuda.current_device()}")

    def get_memory_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)

    def to_host(self, array: DeviceArray) -> Array:
        return array.cpu().numpy()

    def apply_elementwise(self, function_name: str, *operands: Any, out: DeviceArray) -> DeviceArray:
        return getattr(torch, function_name)(*operands, out=out)

    def factorize_in_place(self, matrix: DeviceArray) -> DeviceArray | None:
        # The transpose is column-major, which the library overwrites without a copy.
        status = torch.empty((), dtype=torch.int32, device=self.device)
        factor, status = torch.linalg.cholesky_ex(matrix.T, out=(matrix.T, status))
        return None if status.item() else factor

    def invert_triangular(self, lower_factor: DeviceArray) -> DeviceArray:
        identity = torch.eye(len(lower_factor), dtype=lower_factor.dtype, device=self.device)
        return torch.linalg.solve_triangular(lower_factor, identity, upper=False)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise TsvrError(
                "the GPU ran out of memory; stop other processes that use it, decrease --folds, or omit --device"
            ) from error
