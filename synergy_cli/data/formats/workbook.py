"""xlsx workbooks."""

import io
import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import fastexcel
import polars as pl

from synergy_cli.data.formats.header import MAX_SAMPLE_ROWS, find_header
from synergy_cli.data.formats.number_parsing import NotationDetector
from synergy_cli.data.formats.raw_table import (
    ColumnTypes,
    Dialect,
    FileError,
    ParseHints,
    RawBatch,
    RawTable,
    create_raw_table,
)

ERROR_PREFIX = "#\ue000"
"""Prefix of the text that replaces an error cell or an uncomputed formula. U+E000 is for private use."""
UNCOMPUTED = "a formula without a computed value. Open the workbook in a spreadsheet program and save it"
HAS_FORMULA_OR_ERROR = re.compile(rb"""[<:]f[ >/]|t=["']e["']""")
CELL = re.compile(rb"<(?P<ns>\w+:|)c(?P<attributes>(?:\s[^>]*)?)(?<!/)>(?P<content>.*?)</(?P=ns)c>", re.DOTALL)
CELL_TYPE = re.compile(rb"""\st=["'](\w+)["']""")
FORMULA = re.compile(rb"<(\w+:)?f[ >/]")
VALUE = re.compile(rb"<(?:\w+:)?v(?:\s[^>]*)?>([^<]+)<")
RECALCULATES_ON_LOAD = re.compile(rb"""fullCalcOnLoad=["'](1|true)""")


def open_workbook(name: str, path: Path, hints: ParseHints, dialect: Dialect) -> RawTable:
    try:
        workbook = fastexcel.read_excel(_expose_errors(path.read_bytes()))
        sheets = {sheet: workbook.load_sheet(sheet, header_row=None, dtypes="string") for sheet in workbook.sheet_names}
        nonempty = [title for title, sheet in sheets.items() if sheet.height and sheet.visible == "visible"]
        tables = [title for title in nonempty if sheets[title].width > 1] or nonempty
        if len(tables) != 1:
            raise FileError(f"{name} has {len(tables)} sheets with a table. Save one as a separate file.")
        texts = sheets[tables[0]].to_polars()
        # As text, a number has only nine decimals.
        numbers = workbook.load_sheet(tables[0], header_row=None, dtypes="float").to_polars()
    except fastexcel.FastExcelError as error:
        raise FileError(f"{name} can't be read as a workbook. Save it again as .xlsx or CSV: {error}") from None
    header = find_header(name, texts.head(MAX_SAMPLE_ROWS).fill_null("").rows(), hints, dialect)
    has_data = texts.select(pl.any_horizontal(pl.all().str.strip_chars() != "")).to_series().fill_null(False)
    start = header.data_start
    texts, numbers = texts[start:].filter(has_data[start:]), numbers[start:].filter(has_data[start:])

    def get_column(index: int, is_float: bool) -> pl.Series:
        text, number = texts.to_series(index), numbers.to_series(index)
        if not is_float:
            return text
        # With an exponent, a numeric cell such as 12.125 doesn't depend on the notation of the text cells.
        formatted = number.cast(pl.String).str.replace(r"^(-?\d+\.\d+)$", "${1}e0")
        return formatted.zip_with(number.is_not_null(), text)

    def read_batches(column_types: ColumnTypes) -> Iterator[RawBatch]:
        batch = RawBatch(len(texts), {index: get_column(index, is_float) for index, is_float in column_types.items()})
        for index in column_types:
            column = texts.to_series(index)
            for row in column.str.starts_with(ERROR_PREFIX).arg_true():
                label = header.names[index] or f"Column {index}"
                content = column[row].removeprefix(ERROR_PREFIX)
                batch.error_messages.setdefault(row, f"{label}: the cell holds {content}.")
        yield batch

    detector = NotationDetector(name, ".", dialect.decimal_mark)
    return replace(create_raw_table(name, header.names, read_batches), detector=detector, units=header.units)


def _expose_errors(content: bytes) -> bytes:
    """Rewrite error cells and uncomputed formulas as text, since fastexcel reads both as empty."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    # XlsxWriter stores 0 for every formula, and asks the spreadsheet program to recalculate.
    has_placeholders = bool(RECALCULATES_ON_LOAD.search(members.get("xl/workbook.xml", b"")))

    def replace_cell(cell: re.Match[bytes]) -> bytes:
        cell_type = match[1] if (match := CELL_TYPE.search(cell["attributes"])) else b"n"
        value = match[1] if (match := VALUE.search(cell["content"])) else b""
        is_uncomputed = (not value and cell_type not in (b"str", b"inlineStr")) or (
            has_placeholders and value in (b"0", b"")
        )
        if cell_type == b"e" and value != b"#N/A":  # #N/A is a spreadsheet's missing value
            error_message = b"the formula error %s. Correct it" % value
        elif is_uncomputed and FORMULA.search(cell["content"]):
            error_message = UNCOMPUTED.encode()
        else:
            return cell[0]
        attributes, prefix = CELL_TYPE.sub(b"", cell["attributes"]), cell["ns"]
        text = b"<%sv>%s%s</%sv>" % (prefix, ERROR_PREFIX.encode(), error_message, prefix)
        return b'<%sc%s t="str">%s</%sc>' % (prefix, attributes, text, prefix)

    rewritten = {
        name: CELL.sub(replace_cell, xml)
        for name, xml in members.items()
        if "worksheets/" in name and name.endswith(".xml") and HAS_FORMULA_OR_ERROR.search(xml)
    }
    if not rewritten:
        return content
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, member in (members | rewritten).items():
            archive.writestr(name, member)
    return buffer.getvalue()
