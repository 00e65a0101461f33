"""Reference scripts that use other libraries instead of tsvr.

Usage: external_estimators.py FUNCTION [ARGUMENT...]

Each function imports its own dependencies, so that the time of a process includes only the imports that it needs.
"""

import sys

import joblib
import numpy as np
import pandas as pd


def read_features_and_target(path):
    """Return the feature DataFrame and the target array of the CSV file `path`, whose last column is the target."""
    frame = pd.read_csv(path)
    return frame.iloc[:, :-1], frame.iloc[:, -1].to_numpy(float)


def _compute_rmse(predicted, actual):
    return np.sqrt(np.mean((predicted - actual) ** 2))


def fit_ridge(train_path, model_path=None):
    from sklearn.linear_model import Ridge

    features, target = read_features_and_target(train_path)
    features = pd.get_dummies(features)
    model = Ridge().fit(features, target)
    if model_path:
        joblib.dump(model, model_path)


def predict_ridge(model_path, data_path, output_path):
    predicted = joblib.load(model_path).predict(pd.get_dummies(read_features_and_target(data_path)[0]))
    pd.DataFrame({"prediction": predicted}).to_csv(output_path, index=False)


def compute_ridge_cv_rmse(train_path, test_path):
    """Return the RMSE on `test_path` of `RidgeCV` fitted to `train_path`.

    The features are standardized numbers, missing value indicators and one-hot categories.
    """
    from sklearn.compose import make_column_transformer
    from sklearn.impute import MissingIndicator, SimpleImputer
    from sklearn.linear_model import RidgeCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    features, target = read_features_and_target(train_path)
    test_features, test_target = read_features_and_target(test_path)
    numeric_names = list(features.select_dtypes("number"))
    categorical_names = [name for name in features if name not in numeric_names]
    encoder = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), numeric_names),
        (MissingIndicator(error_on_new=False), numeric_names),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), categorical_names),
    )
    model = make_pipeline(encoder, RidgeCV(np.logspace(-3, 5, 25))).fit(features, target)
    return _compute_rmse(model.predict(test_features), test_target)


def evaluate_catboost(train_path, test_path):
    """Print the RMSE on `test_path` of CatBoost fitted to `train_path`, with one-hot encoded categories."""
    from catboost import CatBoostRegressor

    features, target = read_features_and_target(train_path)
    test_features, test_target = read_features_and_target(test_path)
    features = pd.get_dummies(features)
    model = CatBoostRegressor(verbose=0, allow_writing_files=False).fit(features, target)
    predicted = model.predict(pd.get_dummies(test_features).reindex(columns=features.columns, fill_value=False))
    print(_compute_rmse(predicted, test_target))


def evaluate_catboost_with_types(train_path, test_path):
    """Print the RMSE on `test_path` of CatBoost fitted to `train_path`, with native categories.

    Dates are encoded as elapsed days, weekday and day of year.
    """
    from catboost import CatBoostRegressor

    features, target = read_features_and_target(train_path)
    test_features, test_target = read_features_and_target(test_path)
    combined, categorical_names = pd.concat([features, test_features]), []
    for name in combined.select_dtypes(exclude="number"):
        dates = pd.to_datetime(combined[name].astype(str), format="%Y-%m-%d", errors="coerce")
        if dates.notna().all():
            combined[name] = (dates - dates.min()).dt.days
            combined[f"{name} weekday"], combined[f"{name} day"] = dates.dt.weekday, dates.dt.dayofyear
        else:
            combined[name] = combined[name].fillna("<missing>").astype(str)
            categorical_names.append(name)
    model = CatBoostRegressor(verbose=0, allow_writing_files=False, cat_features=categorical_names)
    predicted = model.fit(combined[: len(features)], target).predict(combined[len(features) :])
    print(_compute_rmse(predicted, test_target))


def evaluate_sparse_grid_search(train_path, test_path, algorithm):
    """Print the RMSE on `test_path` of `Ridge` if `algorithm` is "lstsvr", and otherwise of `LinearSVR`.

    The grid is the conventional 2^-8 to 2^8, in factors of 4. The search uses all cores. The model is tuned and fitted
    on `train_path`.
    """
    from sklearn.datasets import load_svmlight_files
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import LinearSVR

    features, target, test_features, test_target = load_svmlight_files([train_path, test_path])
    features.indices, features.indptr = features.indices.astype(np.int32), features.indptr.astype(np.int32)
    model, parameter_name = (Ridge(), "alpha") if algorithm == "lstsvr" else (LinearSVR(), "C")
    grid = {parameter_name: 2.0 ** np.arange(-8, 9, 2)}
    search = GridSearchCV(model, grid, scoring="neg_mean_squared_error", n_jobs=-1)
    print(_compute_rmse(search.fit(features, target).predict(test_features), test_target))


class StandardizedData:
    """A one-hot encoded and standardized training set, with the transforms that were fitted to it."""

    def __init__(self, features, target):
        encoded = pd.get_dummies(features).astype(float)
        self.columns = encoded.columns
        self.feature_mean, self.feature_std = encoded.mean(), encoded.std(ddof=0).replace(0, 1)
        self.target_mean, self.target_std = target.mean(), target.std()
        self.features, self.target = self.transform_features(features), (target - self.target_mean) / self.target_std

    def transform_features(self, features):
        encoded = pd.get_dummies(features).reindex(columns=self.columns, fill_value=0).astype(float)
        return np.ascontiguousarray((encoded - self.feature_mean) / self.feature_std)

    def inverse_transform_target(self, values):
        return values * self.target_std + self.target_mean


def tune_svr(data, kernel):
    """Return an unfitted model with the best hyperparameters of a 5-fold grid search on at most 1,500 rows of `data`.

    `kernel` is "linear" or "rbf" for LIBSVM, or "liblinear" for LIBLINEAR.
    """
    from sklearn.model_selection import GridSearchCV, KFold
    from sklearn.svm import SVR, LinearSVR

    grid = {"C": 2.0 ** np.arange(-8, 9)}
    if kernel == "rbf":
        gammas = 2.0 ** np.arange(-7, 4, 2) / data.features.shape[1]
        grid = {"C": 2.0 ** np.arange(-2, 9, 2), "gamma": gammas, "epsilon": [0.01, 0.1]}
    row_indices = np.random.default_rng(0).permutation(len(data.target))[:1500]
    model = LinearSVR(loss="squared_epsilon_insensitive", dual=False) if kernel == "liblinear" else SVR(kernel=kernel)
    job_count = None if kernel == "liblinear" else -1  # LIBLINEAR's fits take less time than starting the workers
    search = GridSearchCV(model, grid, scoring="neg_mean_squared_error", cv=KFold(5), n_jobs=job_count, refit=False)
    return model.set_params(**search.fit(data.features[row_indices], data.target[row_indices]).best_params_)


def fit_libsvm(train_path, model_path):
    data = StandardizedData(*read_features_and_target(train_path))
    joblib.dump(tune_svr(data, "rbf").fit(data.features, data.target), model_path)


def evaluate_nested_svr(path, kernel):
    """Print the nested 5-fold cross-validation RMSE of `tune_svr` with `kernel` on the CSV file `path`."""
    from sklearn.model_selection import KFold

    features, target = read_features_and_target(path)
    predicted = np.empty(len(target))
    for train_indices, test_indices in KFold(5, shuffle=True, random_state=0).split(features):
        data = StandardizedData(features.iloc[train_indices], target[train_indices])
        model = tune_svr(data, kernel).fit(data.features, data.target)
        test_features = data.transform_features(features.iloc[test_indices])
        predicted[test_indices] = data.inverse_transform_target(model.predict(test_features))
    print(_compute_rmse(predicted, target))


def predict_mapie_intervals(train_path, test_path, output_path):
    """Write the predictions and 90% cross-conformal intervals of tuned LIBSVM for `test_path` to `output_path`.

    The model is tuned, fitted and conformalized on `train_path`.
    """
    from mapie.regression import CrossConformalRegressor
    from sklearn.model_selection import KFold

    data, folds = StandardizedData(*read_features_and_target(train_path)), KFold(5, shuffle=True, random_state=0)
    model = CrossConformalRegressor(tune_svr(data, "rbf"), confidence_level=0.9, cv=folds, n_jobs=-1)
    model.fit_conformalize(data.features, data.target)
    predicted, intervals = model.predict_interval(data.transform_features(read_features_and_target(test_path)[0]))
    columns = {"prediction": predicted, "interval_low": intervals[:, 0, 0], "interval_high": intervals[:, 1, 0]}
    data.inverse_transform_target(pd.DataFrame(columns)).to_csv(output_path, index=False)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
