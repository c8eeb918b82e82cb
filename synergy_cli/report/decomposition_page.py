"""The report of one decomposition, or of a champion and its challengers: one HTML file without scripts."""

import base64
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from synergy_cli.core.errors import SynergyError, escape_control_characters, format_names, import_optional
from synergy_cli.decomposition import presentation
from synergy_cli.report import decomposition_figures as figures
from synergy_cli.report.style import CATEGORY_COLORS, VEGA_CONFIG, Figure, shorten_name


def render_single_page(document: presentation.Document, top: int) -> str:
    return render_decomposition_page({"": document}, top)


def render_decomposition_page(documents: figures.Documents, top: int, title: str | None = None) -> str:
    """`documents` maps a name for the legends to each decomposition."""
    vl_convert, jinja = import_optional("vl_convert", "report"), import_optional("jinja2", "report")
    if len(units := {document["run"]["unit"] for document in documents.values()}) > 1:
        raise SynergyError(f"The decompositions differ in their unit ({format_names(sorted(units))}). Use one `scale`.")
    if len(documents) > len(CATEGORY_COLORS):
        raise SynergyError(
            f"A page shows up to {len(CATEGORY_COLORS)} decompositions, not {len(documents)}. Give fewer."
        )
    documents = {escape_control_characters(name): document for name, document in documents.items()}
    first = next(iter(documents.values()))

    def render_figure(figure: Figure) -> dict[str, Any]:
        svg = figure.chart and vl_convert.vegalite_to_svg({"config": VEGA_CONFIG} | figure.chart, allowed_base_urls=[])
        return vars(replace(figure, chart=None)) | {"image": svg and base64.b64encode(svg.encode()).decode()}

    change = f"The change in '{shorten_name(first['plotted_target'])}' ({units.pop()})"
    sections = [
        ("Shares of variance", "", "", figures.build_ranking_figures(documents, top)),
        (
            "Main effects",
            f"{change}, as a mean over the rows in each bin.",
            "narrow",
            figures.build_curve_figures(documents),
        ),
        (
            "Strongest pairs",
            f"{change}, beyond both main effects. Grey cells have no rows.",
            "wide" if len(documents) > 1 else "",
            figures.build_surface_figures(documents),
        ),
    ]
    package_files = files(__package__)
    template = package_files.joinpath("decomposition_page.html").read_text("utf-8")
    model_path = Path(first["run"]["spec"]["model"])
    page: str = jinja.Template(template, autoescape=True, trim_blocks=True).render(
        title=title
        or (
            " and ".join(documents)
            if len(documents) > 1
            else f"Decomposition of {Path(model_path.parent.name, model_path.name)}"
        ),
        sections=[(*texts, list(map(render_figure, items))) for *texts, items in sections if items],
        documents=[
            {
                "name": name if len(documents) > 1 else "",
                "paragraph": " ".join(presentation.list_sentences(document)),
                "tables": presentation.list_tables(document, top),
                "checks": document.get("checks", []),
                "run": document["run"],
            }
            for name, document in documents.items()
        ],
        style=package_files.joinpath("page.css").read_text("utf-8"),
    )
    return page
