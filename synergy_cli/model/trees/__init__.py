"""Parsing ONNX's tree ensembles."""
