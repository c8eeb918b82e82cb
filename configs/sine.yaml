# 1 + 2·x1² + 3·sin x2 + 4·x1·x2². Its synergies are its four terms.
model: ../sample_models/sine.onnx
inputs: [{x1: 1, x2: 2}, {x1: -2, x2: -1}, {x1: 2, x2: 0.5}]
baseline: zeros
method: synergy
order: all
total: true  # also each set's sum over its subsets
