"""Structural analyses of an ONNX graph."""
