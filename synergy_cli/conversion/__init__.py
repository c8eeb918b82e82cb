"""Fitted estimators and boosters as models: converted to ONNX where that verifies, and called otherwise."""
