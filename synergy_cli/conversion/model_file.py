"""Conversion of a booster's own model file to a verified ONNX file."""

import json
from dataclasses import dataclass
from pathlib import Path

from synergy_cli.conversion.estimator import Estimator
from synergy_cli.conversion.libraries import load_booster_file
from synergy_cli.conversion.source_model import ConversionError
from synergy_cli.core.errors import SynergyError, import_optional
from synergy_cli.core.files import open_atomic, validate_output_paths
from synergy_cli.data.formats.raw_table import Dialect
from synergy_cli.data.formats.sources import resolve_sources, spool_pipes
from synergy_cli.data.tabular.dataset import TabularDataset
from synergy_cli.model.graph.protos import pb
from synergy_cli.spec.schema import Spec


@dataclass(frozen=True)
class ConversionSummary:
    estimator: str
    columns: tuple[str, ...]
    categorical_columns: tuple[str, ...]
    point_count: int
    max_difference: float
    skipped_row_count: int


def convert_file(spec: Spec, out: Path) -> ConversionSummary:
    """Convert the file `spec.model`. Write `out` only if it equals the library on `spec.inputs`."""
    import_optional("onnxmltools", "convert")
    path = Path(spec.model)
    booster = load_booster_file(path)
    sources = spool_pipes(resolve_sources("inputs", spec.inputs, dialect=Dialect.from_keys(vars(spec))))
    estimator = Estimator(booster, spec, sources[0])
    dataset = TabularDataset(spec, estimator.signature, sources)
    validate_output_paths([path, *dataset.paths], [out])
    dataset.reader.warn_column_order()
    try:
        proto = estimator.build_graph(dataset)
    except ConversionError as error:
        raise SynergyError(
            f"{path} can't be converted. {error} In Python, `explain()` takes the loaded model, and calls it directly."
        ) from None
    layout, verifier = dataset.layout, estimator.verifier
    assert verifier is not None
    if layout.has_names:
        pb.helper.set_model_props(proto, {"feature_names": json.dumps(layout.names)})
    with open_atomic(out) as stream:
        stream.write(proto.SerializeToString())
    return ConversionSummary(
        estimator.name,
        layout.names,
        tuple(layout.names[index] for index in estimator.signature.categories),
        verifier.point_count,
        verifier.max_difference,
        dataset.reader.skipped_row_count,
    )
