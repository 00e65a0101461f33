"""The fallback to explicit features, when no solver succeeds on an implicit operator."""

from collections.abc import Callable

from tsvr_cli.selection.search_space import NoCandidateError
from tsvr_cli.solvers.solve import UncertifiedError
from tsvr_cli.training.config import FitConfig
from tsvr_cli.training.feature_cache import FeatureCache
from tsvr_cli.training.planner import can_form_explicit_features


def call_with_explicit_fallback[Result](
    function: Callable[[bool], Result], cache: FeatureCache, config: FitConfig, force_explicit: bool = False
) -> Result:
    """Return `function(force_explicit)`, or `function(True)` if that fails on implicit features from `cache`.

    For a problem with a loss term, kernel matrices and sparse operators support only ADMM, which can fail to converge
    on a nearly exact fit. Explicit features also support the interior-point method. The retry requires that explicit
    features can be formed under `config`.
    """
    try:
        return function(force_explicit)
    except UncertifiedError, NoCandidateError:
        if cache.has_explicit_features or not can_form_explicit_features(cache.training.shape, config):
            raise
    return function(True)  # outside the handler, whose traceback references the implicit features
