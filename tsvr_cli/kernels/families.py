"""The registry of kernel families, with their hyperparameters, search ranges and numerical properties."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tsvr_cli.arrays import Array, IndexArray
from tsvr_cli.kernels.kernel import Kernel, make_standard_kernel
from tsvr_cli.kernels.learned.optimizer import LearnedKernel, learn_kernel
from tsvr_cli.names import KERNELS, resolve_choice
from tsvr_cli.parameters import Parameter, ParameterRange, Params, PilotEstimates, make_log2_range
from tsvr_cli.preprocessing.encoder import FeatureGroup


@dataclass(frozen=True, repr=False)
class KernelFamily:
    """A choice of `--kernel`.

    `make_kernel` builds a kernel from hyperparameters and features, and `learn_kernel` fits one to the features and
    the target. A family defines at most one of them; the linear family defines neither.
    """

    name: str
    parameters: tuple[Parameter, ...] = ()
    make_kernel: Callable[[Params, Array], Kernel] | None = None
    learn_kernel: Callable[[Array, Array, Array, Sequence[FeatureGroup], bool, IndexArray], LearnedKernel] | None = None
    is_nonsmooth: bool = False  # the Nyström approximation improves up to far more landmarks than for a smooth kernel
    is_bounded: bool = True  # the kernel values are at most about 1, so single precision is sufficient
    # The kernel requires only distances or inner products, so sparse rows need no centering.
    supports_sparse: bool = False

    def __repr__(self) -> str:
        return self.name

    @property
    def is_linear(self) -> bool:
        return self.make_kernel is None and self.learn_kernel is None

    def select_params(self, params: Params) -> dict[str, float]:
        """Return the entries of `params` that are hyperparameters of this kernel family."""
        return {parameter.name: params[parameter.name] for parameter in self.parameters}


# The mean squared distance between rows is about twice the total feature variance, which sets the scale of each gamma.
def _make_rbf_gamma_range(pilot: PilotEstimates) -> ParameterRange:
    return make_log2_range(
        0.5 / pilot.total_variance, "smaller", min_exponent=-7, max_exponent=4, scale=1 / pilot.total_variance
    )


def _make_laplace_gamma_range(pilot: PilotEstimates) -> ParameterRange:
    return make_log2_range(
        0.25 / pilot.total_variance**0.5, "smaller", min_exponent=-6, max_exponent=3, scale=pilot.total_variance**-0.5
    )


def _make_poly_gamma_range(pilot: PilotEstimates) -> ParameterRange:
    return make_log2_range(
        0.25 / pilot.total_variance, "smaller", min_exponent=-6, max_exponent=1, scale=1 / pilot.total_variance
    )


def _make_degree_range(pilot: PilotEstimates) -> ParameterRange:
    return ParameterRange(grid=(2, 3), values=(1, 2, 3, 4, 5), initial_value=2, simpler_direction="smaller")


def _get_unit_default(pilot: PilotEstimates) -> float:
    return 1.0


LINEAR_KERNEL = KernelFamily("linear", supports_sparse=True)
RBF_KERNEL = KernelFamily(
    "rbf",
    (Parameter("gamma", ("gamma",), _make_rbf_gamma_range),),
    partial(make_standard_kernel, "rbf"),
    supports_sparse=True,
)
LAPLACE_KERNEL = KernelFamily(
    "laplace",
    (Parameter("gamma", ("gamma",), _make_laplace_gamma_range),),
    partial(make_standard_kernel, "laplace"),
    is_nonsmooth=True,
    supports_sparse=True,
)
POLYNOMIAL_KERNEL = KernelFamily(
    "poly",
    (
        Parameter("gamma", ("gamma",), _make_poly_gamma_range),
        Parameter("degree", ("degree",), _make_degree_range, is_integer=True),
        Parameter("coef0", ("coef0",), _get_unit_default, can_be_zero=True),
    ),
    partial(make_standard_kernel, "poly"),
    is_bounded=False,
)
LEARNED_KERNEL = KernelFamily(
    "learned", (Parameter("gamma", ("gamma",), _get_unit_default),), learn_kernel=learn_kernel, is_nonsmooth=True
)
KERNEL_FAMILIES = {
    family.name: family for family in (LINEAR_KERNEL, RBF_KERNEL, LAPLACE_KERNEL, POLYNOMIAL_KERNEL, LEARNED_KERNEL)
}


def get_kernel_family(name: str) -> KernelFamily:
    """Return the kernel family called `name`. Raise UsageError if there is none."""
    return KERNEL_FAMILIES[resolve_choice(name, KERNELS, "kernel")]
