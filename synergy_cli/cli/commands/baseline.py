from pathlib import Path
from typing import Annotated, Literal

import typer

from synergy_cli.cli.exit_codes import ExitCode
from synergy_cli.cli.flags import DIALECT_KEYS, Flags, add_spec_flags, read_spec
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.files import open_atomic, validate_output_paths

DEFAULT_SIZE = 100


@add_spec_flags(("model", "features", "id", "groups", "seed", *DIALECT_KEYS))
def run_command(
    flags: Flags,
    data: Annotated[list[str], typer.Argument(help="Tables or arrays, a glob, or - for standard input.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="A .csv, .tsv, .parquet, .json, .npy or .npz file.")],
    kind: Annotated[
        Literal["mean", "median", "sample"] | None, typer.Option(help="Default: mean, or sample with --size.")
    ] = None,
    size: Annotated[int | None, typer.Option(min=1, help=f"The rows of a sample. Default: {DEFAULT_SIZE}.")] = None,
) -> ExitCode:
    """Save a mean, a median or a sampled background, so that many runs share it.

    With --model, integer inputs get integers, and categorical inputs get their most frequent value.

    Example: synergy baseline training.csv --model model.onnx --kind median --out baseline.csv
    """
    from synergy_cli.data.formats.raw_table import Dialect
    from synergy_cli.data.formats.sources import resolve_sources, spool_pipes
    from synergy_cli.data.tabular.baseline_export import infer_signature, serialize_baseline, validate_suffix
    from synergy_cli.data.tabular.dataset import TabularDataset
    from synergy_cli.data.tabular.reader import read_features
    from synergy_cli.data.tabular.statistics import sample_rows
    from synergy_cli.model.loader import load_model

    kind = kind or ("sample" if size else "mean")
    if size and kind != "sample":
        raise SynergyError(f"--kind {kind} is one row, but --size is {size}. Omit --size, or use --kind sample.")
    validate_suffix(out)
    spec = read_spec(None, {"model": "", **flags, "inputs": data, "baseline": "zeros"})
    model_file = load_model(Path(spec.model)) if spec.model else None
    sources = spool_pipes(resolve_sources("inputs", data, dialect=Dialect.from_keys(vars(spec))))
    if model_file:
        signature = model_file.signature
    else:
        signature = infer_signature(sources[0], read_features(spec.features, spec.id), spec.id)
    dataset = TabularDataset(spec, signature, sources)
    validate_output_paths([*dataset.paths, *(model_file.paths if model_file else ())], [out])
    if kind == "sample":
        rows = sample_rows(dataset.reader.iter_valid_tensors(), size or DEFAULT_SIZE, spec.seed)
    else:
        rows = dataset.compute_baseline_statistic(kind)
    with open_atomic(out) as stream:
        stream.write(serialize_baseline(rows, dataset.layout, out.suffix.lower()))
    return ExitCode.INCOMPLETE if dataset.reader.skipped_row_count else ExitCode.SUCCESS
