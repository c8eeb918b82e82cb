# The paper's example, 2·x1 − 3·x2 + x1·x3 − 15. Only x1 and x3 act together.
model: ../sample_models/quadratic.onnx
inputs: [{x1: 1, x2: 1, x3: 1}]
baseline: zeros
method: shapley-taylor
order: 2
