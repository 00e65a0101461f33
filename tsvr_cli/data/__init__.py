"""Data structures for datasets, time series, calendar features and time zones."""
