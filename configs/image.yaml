# Which parts of a photo act together for ResNet-18. Run `make pretrained` first.
model: ../sample_models/pretrained/resnet18/model.onnx
preprocess: ../sample_models/pretrained/resnet18/config.json
labels: ../sample_models/pretrained/resnet18/labels.txt
inputs: ../sample_models/cat.png
regions: 3x3
baseline: black
method: shapley-taylor
order: 2
