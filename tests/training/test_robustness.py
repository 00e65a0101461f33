"""Hyperparameter selection and certification under inexact solves, outliers and rounding error."""

import numpy as np
import pytest
from primal import solve_twin_primal, standardize_columns
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from support import (
    FIXED_PARAMS,
    compute_rmse,
    fit_dataset,
    make_dataset,
    make_design,
    make_regression,
    predict_twin_functions,
    write_csv,
)

from tsvr_cli.metrics import RMSE
from tsvr_cli.names import ALGORITHMS
from tsvr_cli.selection.search_space import SearchDimension, SearchSpace
from tsvr_cli.selection.selector import CandidateScorer, select_best_candidate
from tsvr_cli.selection.splits import make_splits
from tsvr_cli.solvers.certificate import compute_relative_gaps
from tsvr_cli.solvers.least_squares import solve_least_squares
from tsvr_cli.solvers.problem import Batch, Problem
from tsvr_cli.solvers.solve import UncertifiedError, solve
from tsvr_cli.training.fit import MAX_RIDGE_INCREASES, RIDGE_INCREASE_FACTOR


def make_linear_dataset(noise_std):
    rng = np.random.default_rng(0)
    features = rng.uniform(size=(300, 1))
    return make_dataset(features, 3 * features[:, 0] + noise_std * rng.normal(size=300))


def make_search_space():
    """Return the search space of the integers c = 0 to 8, which starts at c = 4."""
    return SearchSpace([SearchDimension("c", ("c",), tuple(range(9)), start_index=4)])


def make_scorer(compute_errors):
    """Return a scorer of 400 held-out rows, whose errors for a candidate are `compute_errors(c)`."""
    return CandidateScorer(
        lambda candidates: np.array([compute_errors(params["c"]) for params in candidates]),
        held_out=make_dataset(np.empty((400, 0)), np.zeros(400)),
        scheme="",
        min_stride=1,
    )


def inject_final_solve_failures(monkeypatch, failure_count):
    """Make the first `failure_count` final solves raise UncertifiedError, using `monkeypatch`.

    Return a list of every attempt's ridge.
    """
    attempted_ridges = []

    def solve_or_fail(design, problems, *arguments):
        attempted_ridges.append(min(problem.ridge for problem in problems))
        if len(attempted_ridges) <= failure_count:
            raise UncertifiedError("injected failure")
        return solve(design, problems, *arguments)

    monkeypatch.setattr("tsvr_cli.training.final_model.solve", solve_or_fail)
    return attempted_ridges


@pytest.mark.parametrize("algorithm", ALGORITHMS[:1] + ALGORITHMS[2:])
def test_tuning_score_matches_certified_fold_refits(algorithm):
    dataset = make_linear_dataset(0.02)
    model = fit_dataset(dataset, algorithm)
    params = " ".join(f"{name}={value}" for name, value in model.record.params.items())
    predictions, targets = [], []
    for split in make_splits(dataset, 5):
        fold_model = fit_dataset(dataset.take(split.compute_train_indices(dataset)), algorithm, params)
        predictions.append(fold_model.predict(dataset.features[split.test_indices]).prediction)
        targets.append(dataset.target[split.test_indices])
    assert model.record.tuning.rmse == pytest.approx(compute_rmse(np.hstack(predictions), np.hstack(targets)), rel=0.01)
    assert compute_rmse(model.predict(dataset.features).prediction, dataset.target) < 0.021


@pytest.mark.parametrize(("params", "search"), [("", "grid"), ("c=1", "auto"), ("c=1", "grid")])
def test_svr_searches_unspecified_epsilon(params, search):
    tuning = fit_dataset(make_linear_dataset(0.002), "svr", params, search=search).record.tuning
    assert "eps" in tuning.searched_names
    assert tuning.rmse < 0.0025


def test_select_best_candidate_with_inaccurate_inexact_scores():
    certified_scorer = make_scorer(lambda c: np.full(400, 1.0 + abs(c - 8)))
    inexact_scorer = make_scorer(lambda c: np.full(400, 1.0 + abs(c - 1)))
    selection = select_best_candidate(make_search_space(), RMSE, certified_scorer, inexact_scorer, can_repeat=True)
    assert selection.params == {"c": 8}


@pytest.mark.parametrize(("outlier_count", "min_rmse_c", "expected_c"), [(3, 1, 8), (40, 0, 0)])
def test_select_best_candidate_with_outliers(outlier_count, min_rmse_c, expected_c):
    """The inliers favor c = 8, and the outliers dominate the RMSE. Only 40 outliers are a significant difference."""
    inlier_errors, is_outlier = np.random.default_rng(0).normal(size=400), np.arange(400) < outlier_count
    scorer = make_scorer(lambda c: np.where(is_outlier, 30 + c, inlier_errors * (2 - c / 8)))
    rmse_by_c = scorer.compute_scores([{"c": c} for c in range(9)], RMSE, resolution=0)
    assert rmse_by_c[0] < rmse_by_c[8]
    assert rmse_by_c.argmin() == min_rmse_c

    huber_metric = RMSE.huberize(inlier_errors, is_robust=False)
    selection = select_best_candidate(make_search_space(), huber_metric, scorer, scorer, can_repeat=True)
    assert selection.params == {"c": expected_c}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("algorithm", ["svr", "tpisvr"])
def test_robust_algorithm_with_contaminated_target(algorithm, seed):
    rng = np.random.default_rng(seed)
    features, test_features = rng.uniform(-4, 4, (200, 1)), np.linspace(-3.8, 3.8, 200)[:, None]
    noise = rng.normal(size=200) * np.where(rng.random(200) < 0.1, 4, 0.04)
    model = fit_dataset(make_dataset(features, np.sinc(features[:, 0]) + noise), algorithm, kernel="rbf")
    assert compute_rmse(model.predict(test_features).prediction, np.sinc(test_features[:, 0])) < 0.04


@pytest.fixture
def skewed_data_path(tmp_path):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(600, 2))
    return write_csv(tmp_path / "d.csv", features, features[:, 0] + rng.exponential(size=600) ** 1.5)


def test_fit_minimizes_requested_metric(tsvr, skewed_data_path):
    rmse_report, mae_report = (
        tsvr("fit", skewed_data_path, "-a", "tpisvr", "--metric", metric, "-f", "json").json
        for metric in ("rmse", "mae")
    )
    assert mae_report["cv_mae"] < rmse_report["cv_mae"]
    assert rmse_report["cv_rmse"] < mae_report["cv_rmse"]


def test_compare_ranks_by_requested_metric(tsvr, skewed_data_path):
    results = tsvr("compare", skewed_data_path, "--metric", "mae", "-f", "json").json["results"]
    min_mae_result = min(results, key=lambda result: result["mae"])
    assert min_mae_result["best"]
    assert min_mae_result["algo"] in ("svr", "tpisvr")


@pytest.mark.parametrize(("fold_count", "expected"), [(None, "leave-one-out"), (5, "5 folds")])
def test_validation_scheme_follows_requested_fold_count(fold_count, expected):
    assert fit_dataset(make_dataset(*make_regression(100)), folds=fold_count).record.tuning.scheme == expected


@pytest.mark.parametrize(
    ("algorithm", "params", "expected"),
    [("lstsvr", "gamma=0.3", "leave-one-out"), ("tbsvr", "c=1 gamma=0.3", "5 folds")],
)
def test_validation_scheme_with_nystrom_features(algorithm, params, expected):
    model = fit_dataset(make_dataset(*make_regression(2600, 6)), algorithm, params, "laplace", landmark_count=800)
    assert model.record.tuning.scheme == expected


@pytest.mark.parametrize("feature_count", [3, 90])
@pytest.mark.parametrize("algorithm", ["lstsvr", "tpisvr", "svr"])
def test_unpenalized_bias_is_invariant_to_large_offsets(algorithm, feature_count):
    features, target = (values.round(2) for values in make_regression(60, feature_count))
    model, shifted_model = (
        fit_dataset(dataset, algorithm, FIXED_PARAMS[algorithm], should_scale=False)
        for dataset in (make_dataset(features, target), make_dataset(features + 1e10, target + 1e9))
    )
    actual = predict_twin_functions(shifted_model, features + 1e10) - 1e9
    np.testing.assert_allclose(actual, predict_twin_functions(model, features), atol=2e-3)


@pytest.mark.parametrize("feature_count", [3, 90])
@pytest.mark.parametrize("algorithm", ["tsvr", "tbsvr", "ltsvr"])
def test_centering_preserves_penalty_on_uncentered_bias(algorithm, feature_count):
    features, target = make_regression(60, feature_count)
    features, target = features + 30, target + 100
    model = fit_dataset(make_dataset(features, target), algorithm, FIXED_PARAMS[algorithm], should_scale=False)
    expected = solve_twin_primal(algorithm, features, target, model.record.params)
    np.testing.assert_allclose(predict_twin_functions(model, features), expected, atol=1e-3)


def test_duality_gap_detects_ill_conditioned_factorization():
    features, target = make_regression(200, 2)
    design = make_design(features + np.array([0, 1e12]), target)
    batch = Batch([Problem(1.0, free_bias=True, squares=True)])
    point = solve_least_squares(design, batch)
    assert compute_rmse(design.operator.matmat(point.coefficients), target) > 1.5
    assert compute_relative_gaps(design, batch, point) > 0.1


@pytest.mark.parametrize("algorithm", ["tpisvr", "svr"])
@pytest.mark.parametrize("seed", range(3))
def test_fit_is_certified_with_weights_spanning_twelve_orders_of_magnitude(algorithm, seed):
    weights = 10 ** np.random.default_rng(seed).uniform(-6, 6, 120)
    model = fit_dataset(make_dataset(*make_regression(120, 4, seed), weights=weights), algorithm, kernel="rbf")
    assert model.record.duality_gap <= 1e-6


def test_ordered_search_with_groups_spanning_initial_folds():
    dataset = make_dataset(*make_regression(180), groups=np.arange(180) // 60, order_keys=np.arange(180.0))
    assert fit_dataset(dataset).record.tuning.r2 > 0.5


@pytest.mark.parametrize("failure_count", range(1, MAX_RIDGE_INCREASES + 1))
def test_uncertified_final_fit_falls_back_to_larger_ridge(monkeypatch, failure_count):
    dataset = make_dataset(*make_regression())
    attempted_ridges = inject_final_solve_failures(monkeypatch, failure_count)
    record = fit_dataset(dataset, "lstsvr").record
    assert len(attempted_ridges) == failure_count + 1
    assert np.all(np.divide(attempted_ridges[1:], attempted_ridges[:-1]) >= RIDGE_INCREASE_FACTOR)
    assert 1 / record.params["c1"] == pytest.approx(attempted_ridges[-1])
    assert record.duality_gap <= record.gap_tolerance

    # The reported score is that of the fallback candidate, not of the initially selected one.
    reference = Ridge(attempted_ridges[-1])
    loo_predictions = cross_val_predict(
        reference, standardize_columns(dataset.features), dataset.target, cv=LeaveOneOut()
    )
    assert record.tuning.rmse == pytest.approx(compute_rmse(loo_predictions, dataset.target))


@pytest.mark.parametrize(
    ("params", "search", "expected_attempt_count"),
    [("", "auto", MAX_RIDGE_INCREASES + 1), ("", "grid", 1), (FIXED_PARAMS["lstsvr"], "auto", 1)],
)
def test_uncertified_final_fit_raises_without_remaining_fallback(monkeypatch, params, search, expected_attempt_count):
    attempted_ridges = inject_final_solve_failures(monkeypatch, failure_count=np.inf)
    with pytest.raises(UncertifiedError, match="injected failure"):
        fit_dataset(make_dataset(*make_regression()), "lstsvr", params, search=search)
    assert len(attempted_ridges) == expected_attempt_count
