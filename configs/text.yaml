# Which words act together for a sentiment model. Run `make pretrained` first.
model: ../sample_models/pretrained/distilbert/model.onnx
tokenizer: ../sample_models/pretrained/distilbert/tokenizer.json
labels: ../sample_models/pretrained/distilbert/config.json
text: [the film was not bad]
baseline: mask
method: shapley-taylor
order: 2
