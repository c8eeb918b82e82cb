# A smooth network with 30 features: too many for every coalition, so values come with an error.
model: ../sample_models/tumour/model.onnx
inputs: ../sample_models/tumour/inputs.csv
baseline: median
rows: 0:2
target: malignant
method: [shapley-taylor, integrated-hessian]  # one sampled, one integrated along the path
checks:
  # Exit 1 if pairs make up more than 70% of any row's values.
  - {size: 2, max_share: 0.7}
