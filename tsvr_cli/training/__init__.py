"""Training: configuration, planning, the hyperparameter search, the final solve and interval calibration."""
