"""Cross-validation, statistical tests, external estimators and task execution."""
