# A scikit-learn pipeline with three classes. Its 13 features are few enough to try every coalition.
model: ../sample_models/wine/model.onnx
inputs: ../sample_models/wine/inputs.csv
baseline: mean      # of all 50 wines, whatever `rows` chooses
rows: 0:3
target: predicted   # or a label such as "cultivar 2", or all
scale: margin       # the logit; a softmax would make even additive features look as if they interact
method: [shapley-taylor, faith-shap]  # both from one set of model calls
top: 8
