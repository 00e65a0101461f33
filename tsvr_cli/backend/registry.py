"""The backend of each value of --device. PyTorch is imported only when a GPU is requested."""

from functools import cache
from importlib.util import find_spec

from tsvr_cli.backend.base import CPU_BACKEND, Backend
from tsvr_cli.backend.device import DeviceBackend
from tsvr_cli.errors import TsvrError


def open_backend(device: str) -> Backend:
    """Return the backend of `device`, or raise TsvrError if it is unavailable."""
    return CPU_BACKEND if device == "cpu" else open_device_backend()


def open_device_backend() -> DeviceBackend:
    """Return the backend of this process's current CUDA device, or raise TsvrError if there is none."""
    return _create_cuda_backend()


@cache
def _create_cuda_backend() -> DeviceBackend:
    if not (find_spec("torch") and find_spec("array_api_compat")):
        raise TsvrError("--device cuda requires PyTorch; install the gpu extra: pip install '.[gpu]'")
    from tsvr_cli.backend.torch_backend import TorchBackend

    return TorchBackend.from_cuda()
