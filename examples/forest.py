"""An external estimator for `tsvr cv` and `tsvr compare`. `MODEL` can be any scikit-learn regressor."""

from sklearn.ensemble import RandomForestRegressor

TITLE = "Random forest"
MODEL = RandomForestRegressor(min_samples_leaf=5)
