"""Fetch four language models from the Hugging Face Hub, and export them with optimum to sample_models/pretrained/.

`make language-models` installs requirements-language.txt and runs this.
"""

from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download
from optimum.exporters.onnx import main_export, model_configs

DIRECTORY = Path(__file__).resolve().parent / "pretrained"
EMBEDDING_MODEL = "Xenova/all-MiniLM-L6-v2"
EXPORTS = {
    "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", "text-classification"),
    "distilgpt2": ("distilbert/distilgpt2", "text-generation-with-past"),
    "distilgpt2-no-cache": ("distilbert/distilgpt2", "text-generation"),
    "squad": ("distilbert/distilbert-base-cased-distilled-squad", "question-answering"),
}


def unbind_partials():
    """From Python 3.14 on, a `partial` in a class binds like a method, which optimum-onnx 0.1 doesn't expect."""
    for config_class in vars(model_configs).values():
        factory = vars(config_class).get("NORMALIZED_CONFIG_CLASS") if isinstance(config_class, type) else None
        if isinstance(factory, partial):
            config_class.NORMALIZED_CONFIG_CLASS = staticmethod(factory)


if __name__ == "__main__":
    unbind_partials()
    snapshot_download(EMBEDDING_MODEL, local_dir=DIRECTORY / "minilm")
    for name, (repository, task) in EXPORTS.items():
        main_export(repository, DIRECTORY / name, task=task, do_validation=False)
