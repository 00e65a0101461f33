"""The optimization problem and the hyperparameter ranges of each algorithm, with one module for each algorithm."""
