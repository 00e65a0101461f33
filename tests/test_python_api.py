"""Tests of the scikit-learn estimators and of loading a saved model from Python."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import FIXED_PARAMS, HOUSES, WAVE, make_param_options, parse_csv_columns
from threadpoolctl import threadpool_info

from tsvr_cli.api import load
from tsvr_cli.backend.threads import limit_threads
from tsvr_cli.estimators import LSTSVR, TBSVR, TPISVR, TSVR

ESTIMATOR_CLASSES = {"tsvr": TSVR, "lstsvr": LSTSVR, "tbsvr": TBSVR, "tpisvr": TPISVR}


@parametrize_with_checks([estimator_class() for estimator_class in ESTIMATOR_CLASSES.values()])
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def test_tuned_estimator_with_one_sample():
    """scikit-learn's `check_fit2d_1sample` requires this wording."""
    with pytest.raises(ValueError, match="1 sample"):
        TBSVR(c=None).fit(np.ones((1, 3)), np.ones(1))


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES.values())
def test_estimator_in_pipeline_and_grid_search(estimator_class):
    frame = pd.read_csv(WAVE).sample(frac=1, random_state=0)
    pipeline = make_pipeline(SplineTransformer(8), estimator_class())
    search = GridSearchCV(pipeline, {f"{estimator_class.__name__.lower()}__c": [100, 200]})
    assert search.fit(frame[["x"]], frame.y).best_score_ > 0.7


@pytest.mark.parametrize("is_tuned", [False, True])
@pytest.mark.parametrize("algorithm_name", ESTIMATOR_CLASSES)
def test_estimator_predictions_match_command(tsvr, algorithm_name, is_tuned):
    params = "" if is_tuned else FIXED_PARAMS[algorithm_name]
    tsvr("fit", WAVE, "-a", algorithm_name, "-k", "rbf", "--interval", 0.9, "-o", "m", *make_param_options(params))
    expected = list(parse_csv_columns(tsvr("predict", "m", WAVE, "--bounds").out).values())

    estimator = ESTIMATOR_CLASSES[algorithm_name](kernel="rbf", interval=0.9)
    estimator.set_params(**{name: None for name in ("c", "reg", "nu") if name in estimator.get_params()})
    estimator.set_params(**{name: float(value) for name, value in (setting.split("=") for setting in params.split())})
    frame = pd.read_csv(WAVE)
    features = frame[["x"]]
    estimator.fit(features, frame.y)
    actual = [
        estimator.predict(features),
        *estimator.predict_bounds(features).T,
        *estimator.predict_interval(features).T,
    ]
    np.testing.assert_allclose(actual, expected, atol=1e-7)


def test_linear_coefficients_use_original_units():
    frame = pd.read_csv(HOUSES)
    features = frame[["area", "age"]]
    estimator = TBSVR().fit(features, frame.price)
    np.testing.assert_allclose(features @ estimator.coef_ + estimator.intercept_, estimator.predict(features))


def test_nonlinear_estimator_has_no_coefficients():
    frame = pd.read_csv(HOUSES)
    assert not hasattr(TBSVR(kernel="rbf").fit(frame[["area", "age"]], frame.price), "coef_")


def test_estimator_rejects_infinite_features():
    with pytest.raises(ValueError, match="infinite"):
        LSTSVR().fit([[1.0], [np.inf], [2.0]], [1, 2, 3])


def test_loaded_model_predicts_from_dataframe_and_array(tsvr):
    tsvr("fit", HOUSES, "-o", "m")
    expected = parse_csv_columns(tsvr("predict", "m", HOUSES).out)["prediction"]
    frame, model = pd.read_csv(HOUSES), load("m")
    np.testing.assert_allclose(model.predict(frame.iloc[:, ::-1]), expected)
    np.testing.assert_allclose(model.predict(frame[model.columns].to_numpy()), expected)


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if "numpy" in pool["filepath"]}


def test_overlapping_thread_limits_restore_blas_thread_count():
    first_limit, second_limit = limit_threads(), limit_threads()
    original_counts = get_blas_thread_counts()
    if original_counts in (set(), {1}):
        pytest.skip("requires a multithreaded BLAS")
    with ThreadPoolExecutor(1) as first_executor, ThreadPoolExecutor(1) as second_executor:
        first_executor.submit(first_limit.__enter__).result()
        second_executor.submit(second_limit.__enter__).result()
        assert get_blas_thread_counts() == {1}
        first_executor.submit(first_limit.__exit__, None, None, None).result()
        second_executor.submit(second_limit.__exit__, None, None, None).result()
    assert get_blas_thread_counts() == original_counts
