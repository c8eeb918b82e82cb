"""Loading, validating and running models. No other package imports onnx or onnxruntime."""
