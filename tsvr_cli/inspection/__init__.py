"""Model inspection: Shapley values, permutation importance, partial dependence and diagnostics."""
