"""The layout of a model directory, as optimum and the Hugging Face Hub write it."""

from pathlib import Path

from synergy_cli.core.errors import SynergyError, format_names

ONNX_SUBDIRECTORY = "onnx"


def find_model_file(path: Path) -> Path:
    """Return `path`, or for a directory its model.onnx, its onnx/model.onnx or its only ONNX file."""
    if not path.is_dir():
        return path
    files = [file for directory in (path, path / ONNX_SUBDIRECTORY) for file in sorted(directory.glob("*.onnx"))]
    if candidates := files if len(files) == 1 else [file for file in files if file.name == "model.onnx"]:
        return candidates[0]
    if not files:
        raise SynergyError(
            f"The directory {path} has no model.onnx or onnx/model.onnx. "
            "Export the model with `optimum-cli export onnx`, or give the path of an ONNX file."
        )
    names = format_names(file.relative_to(path) for file in files)
    raise SynergyError(f"The directory {path} has no model.onnx. Set `model` to one of its files: {names}.")


def list_sidecar_directories(model_path: Path) -> list[Path]:
    """Return the directories that may hold a model's tokenizer and configuration, nearest first."""
    directory = find_model_file(model_path).parent
    if directory.absolute().name != ONNX_SUBDIRECTORY:
        return [directory]
    return [directory, directory.parent if directory.name else Path("..")]


def find_sidecar_file(model_path: Path, name: str) -> Path | None:
    paths = (directory / name for directory in list_sidecar_directories(model_path))
    return next(filter(Path.is_file, paths), None)
