"""Forecasting with a regressor of lagged targets."""
