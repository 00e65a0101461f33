"""Export of fitted models as ONNX graphs or SQL queries."""
