"""Type aliases for the arrays that all packages use."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[np.floating]
type IndexArray = NDArray[np.intp]
type DeviceArray = Any  # an array in the namespace of a Backend: an Array on the host, or a tensor on a GPU
type Matrix = Any  # a 2-D Array or a scipy.sparse.csr_array, which has no type annotations
