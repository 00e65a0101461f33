"""Type inference and numeric conversion of table columns.

The entry points are `training_data.read_training_file` and `prediction_data.PredictionReader`.
"""
