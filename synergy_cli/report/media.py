"""A row's values overlaid on its image or text."""

from contextlib import suppress

from synergy_cli.core.errors import SynergyError, import_optional
from synergy_cli.report.style import Figure
from synergy_cli.report.views import RowView

OVERLAY_PLOTS = ("image", "text")


def build_overlay_figures(row: RowView) -> list[Figure]:
    preparation = row.run.get("preparation", {}) if row.run else {}
    if not preparation.keys() & {"image", "tokenizer"}:
        return []
    name = "image" if "image" in preparation else "text"
    title = f"Over the {name}"
    try:
        if name == "image":
            import_optional("PIL", "image")
            from synergy_cli.report.image_overlay import draw_overlay
        else:
            from synergy_cli.report.text_overlay import draw_overlay
        assert row.run is not None
        return [Figure(name, title, *draw_overlay(row, row.run))]
    except SynergyError as error:
        return [Figure(name, title, str(error))]


def list_text_features(row: RowView) -> list[str]:
    """Return a text's features in reading order, or none if the row is no text or they can't be recovered."""
    with suppress(SynergyError):
        if row.run and "tokenizer" in row.run.get("preparation", {}):
            from synergy_cli.report.text_overlay import list_features

            return [name for name, _ in list_features(row, row.run)]
    return []
