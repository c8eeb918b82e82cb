PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint docs bench sample-models pretrained language-models

demo: .venv/run.stamp
	$(BIN)/synergy run configs/bike.yaml --rows 263 --format table

test: .venv/dev.stamp
	$(BIN)/pytest -q -n auto

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev.stamp .venv-shap/stamp .venv-torch/stamp $(if $(filter media,$(or $(SUITES),media)),pretrained) \
  $(if $(filter language,$(or $(SUITES),language)),language-models)
	$(BIN)/python -m benchmarks $(SUITES)

docs: .venv/dev.stamp
	$(BIN)/python docs/spec.py > docs/spec.md

sample-models: .venv-torch/stamp
	.venv-torch/bin/pip install -q --no-deps ISLP
	.venv-torch/bin/python sample_models/build.py

pretrained: sample_models/pretrained/distilbert/model.onnx

sample_models/pretrained/distilbert/model.onnx: sample_models/export_pretrained.py .venv-pretrained/stamp
	.venv-pretrained/bin/python $<

.venv-pretrained/stamp: sample_models/requirements-pretrained.txt
	$(PYTHON) -m venv .venv-pretrained
	.venv-pretrained/bin/pip install -q -r $<
	touch $@

language-models: sample_models/pretrained/squad/model.onnx

sample_models/pretrained/squad/model.onnx: sample_models/export_language_models.py .venv-language/stamp
	.venv-language/bin/python $<

.venv-language/stamp: sample_models/requirements-language.txt
	$(PYTHON) -m venv .venv-language
	.venv-language/bin/pip install -q -r $<
	touch $@

.venv/run.stamp: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/dev.stamp: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ .venv/run.stamp

.venv-shap/stamp: benchmarks/requirements-shap.txt
	$(PYTHON) -m venv .venv-shap
	.venv-shap/bin/pip install -q -r $<
	touch $@

.venv-torch/stamp: benchmarks/requirements-torch.txt
	$(PYTHON) -m venv .venv-torch
	.venv-torch/bin/pip install -q -r $<
	touch $@
