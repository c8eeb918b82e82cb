"""The mathematics, on numpy arrays. Engines know nothing of files or ONNX."""
