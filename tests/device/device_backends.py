"""Backends that run the GPU code without a GPU."""

import array_api_strict
import numpy as np

from tsvr_cli.backend.device import DeviceBackend

SIMULATED_MEMORY_BYTES = 2**34


class StrictBackend(DeviceBackend):
    """A simulated device, whose arrays raise an error if they are mixed with host arrays or converted implicitly."""

    def __init__(self):
        super().__init__(array_api_strict, array_api_strict.Device("device1"))

    def get_memory_bytes(self):
        return SIMULATED_MEMORY_BYTES

    def to_host(self, array):
        return np.array(array.to_device(array_api_strict.Device("CPU_DEVICE")))

    def factorize_in_place(self, matrix):
        try:
            return self.xp.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:
            return None

    def invert_triangular(self, lower_factor):
        return self.xp.linalg.inv(lower_factor)


def make_cpu_tensor_backend():
    """Return the PyTorch backend on CPU tensors."""
    import torch

    from tsvr_cli.backend.torch_backend import TorchBackend

    torch.set_num_threads(1)  # the threads of parallel test processes would busy-wait for each other
    backend = TorchBackend("cpu")
    backend.get_memory_bytes = lambda: SIMULATED_MEMORY_BYTES
    return backend
