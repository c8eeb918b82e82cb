"""The checks' verdicts as JUnit XML and as Markdown."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any
from xml.etree import ElementTree

from synergy_cli.core.errors import escape_control_characters
from synergy_cli.core.files import write_text
from synergy_cli.spec.schema import Spec

Verdicts = Sequence[dict[str, Any]]

# An undecided check is an error, not a skipped test, which CI systems would show as green.
JUNIT_TAGS = {"failed": "failure", "undecided": "error", "error": "error"}


def render_junit(verdicts: Verdicts) -> str:
    counts = Counter(JUNIT_TAGS.get(verdict["status"]) for verdict in verdicts)
    totals = {"tests": str(len(verdicts)), "failures": str(counts["failure"]), "errors": str(counts["error"])}
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, name="synergy")
    for verdict in verdicts:
        case = ElementTree.SubElement(
            suite,
            "testcase",
            name=escape_control_characters(verdict["name"]),
            classname=escape_control_characters(verdict["subject"]),
        )
        lines = [escape_control_characters(line) for line in verdict["message"].split("\n")]
        tag = JUNIT_TAGS.get(verdict["status"])
        child = ElementTree.SubElement(case, tag or "system-out", {"message": lines[0]} if tag else {})
        child.text = "\n".join(lines)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode", xml_declaration=True) + "\n"


def escape_markdown(text: str) -> str:
    """Escape `text` for a paragraph or a table's cell."""
    lines = (
        re.sub(r"[\\`*_\[\]<>|&~$@#!]|:(?=\S)|(?<=www)\.", r"\\\g<0>", escape_control_characters(line))
        for line in text.split("\n")
    )
    return "<br>".join(lines)


def write_reports(spec: Spec, verdicts: Verdicts) -> None:
    for path, render in ((spec.junit, render_junit), (spec.markdown, render_markdown)):
        if path:
            write_text(path, render(verdicts))


def render_markdown(verdicts: Verdicts) -> str:
    rows = (
        " | ".join(escape_markdown(verdict[key]) for key in ("status", "name", "subject", "message"))
        for verdict in verdicts
    )
    return "| result | check | method | details |\n|---|---|---|---|\n" + "".join(f"| {row} |\n" for row in rows)
