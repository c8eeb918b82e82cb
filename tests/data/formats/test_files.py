"""Every variant of a file gives the rows of the canonical file, or an error message that names the cause."""

import csv
import gzip
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter

from synergy_cli import SynergyError, explain
from synergy_cli.data.formats import decoding, delimited
from tests.support import models
from tests.support.command import synergy

NAMES = ["age", "net income", "debt"]
ROWS = np.round(np.random.default_rng(0).uniform(-50, 50, (30, 3)), 2)
CANONICAL_CSV = pd.DataFrame(ROWS, columns=NAMES).to_csv(index=False)
LINES = CANONICAL_CSV.splitlines()


def save_sum_model(directory, names=NAMES):
    """Its order-1 synergies from zeros are the row itself. Missing values count as −999."""
    weights = {"ones": np.ones((3, 1)), "fill_value": np.array(-999.0)}
    nodes = [
        models.node("IsNaN", ["x"], ["missing"]),
        models.node("Where", ["missing", "fill_value", "x"], ["filled"]),
        models.node("MatMul", ["filled", "ones"], ["y"]),
    ]
    signature = (
        [models.make_tensor_info("x", [None, 3], np.float64)],
        [models.make_tensor_info("y", [None, 1], np.float64)],
    )
    return models.save_model(models.build_model(nodes, *signature, weights, names), directory / "sum.onnx")


@pytest.fixture
def explain_rows(tmp_path):
    def explain_content(content, name="rows.csv", names=NAMES, **keys):
        if isinstance(content, str | bytes):
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
            content = tmp_path / name
        keys = {"baseline": "zeros"} | keys
        return explain(save_sum_model(tmp_path, names), content, method="synergy", order=1, **keys)

    return explain_content


def set_block_size(monkeypatch, size):
    for module in (decoding, delimited):
        monkeypatch.setattr(module, "BLOCK_BYTES", size)


def map_lines(transform):
    return "\n".join(transform(line) for line in LINES) + "\n"


CSV_VARIANTS = {
    "canonical": CANONICAL_CSV,
    "semicolons and decimal commas": CANONICAL_CSV.replace(",", ";").replace(".", ","),
    "semicolons and decimal points": CANONICAL_CSV.replace(",", ";"),
    "quoted decimal commas": map_lines(lambda line: ",".join(f'"{c.replace(".", ",")}"' for c in line.split(","))),
    "tabs": CANONICAL_CSV.replace(",", "\t"),
    "tabs and decimal commas": CANONICAL_CSV.replace(",", "\t").replace(".", ","),
    "pipes": CANONICAL_CSV.replace(",", "|"),
    "byte-order mark and CRLF": "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"),
    "CR": CANONICAL_CSV.replace("\n", "\r"),
    "no last newline": CANONICAL_CSV.strip(),
    "spaces": CANONICAL_CSV.replace(",", " , "),
    "spaces before quotes": map_lines(lambda line: ", ".join(f'"{cell}"' for cell in line.split(","))),
    "title": "Customers\n\n" + CANONICAL_CSV,
    "title with a comma": "Customers, by age\nExported 2024-01-05\n" + CANONICAL_CSV,
    "padded title": "Customers,,\n,,\n" + CANONICAL_CSV,
    "title above semicolons": "Customers, by age\n" + CANONICAL_CSV.replace(",", ";").replace(".", ","),
    "sep line": "sep=;\n" + CANONICAL_CSV.replace(",", ";"),
    "blank rows": "\n" + "\n\n".join(LINES) + "\n\n  \n",
    "rows of separators": "\n,,\n".join(LINES) + "\n,,\n",
    "trailing separators": map_lines(lambda line: line + ","),
    "trailing separators below the header": "\n".join([LINES[0], *(line + "," for line in LINES[1:])]),
    "pandas index": pd.DataFrame(ROWS, columns=NAMES).to_csv(),
    "pandas index saved twice": pd.DataFrame(ROWS, columns=NAMES).reset_index(names="Unnamed: 0").to_csv(),
    "pandas positions": pd.DataFrame(ROWS).to_csv(),
    "no header": "\n".join(LINES[1:]),
    "numpy": "\n".join(" ".join(f"{value:.18e}" for value in row) for row in ROWS),
    "numpy header": "# " + CANONICAL_CSV,
    "uppercase": CANONICAL_CSV.upper(),
    "minus signs": CANONICAL_CSV.replace("-", "−"),
    "UTF-16": CANONICAL_CSV.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": ("\ufeff" + CANONICAL_CSV).encode("utf-16-be"),
    "Windows-1252 title": ("Größe in €\n" + CANONICAL_CSV).encode("cp1252"),
    "units": "\n".join([LINES[0], "years,€/month,-", *LINES[1:]]),
    "no units": "\n".join([LINES[0], "-,-,-", *LINES[1:]]),
    "units in brackets": "\n".join([LINES[0], ",[kg],", *LINES[1:]]),
    "gzip": gzip.compress(CANONICAL_CSV.encode()),
}


@pytest.mark.parametrize("names", [NAMES, None], ids=["named", "unnamed"])
@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_matches_the_canonical_file(explain_rows, variant, names):
    np.testing.assert_allclose(explain_rows(CSV_VARIANTS[variant], names=names).values, ROWS, atol=1e-12)


@pytest.mark.parametrize("variant", ["canonical", "blank rows", "semicolons and decimal commas"])
def test_csv_is_independent_of_block_size(explain_rows, monkeypatch, variant):
    for size in (250, 333, 401):
        set_block_size(monkeypatch, size)
        np.testing.assert_allclose(explain_rows(CSV_VARIANTS[variant]).values, ROWS, atol=1e-12)


@pytest.mark.parametrize("size", [20, 333, 5000])
def test_json_lines_are_independent_of_block_size(explain_rows, monkeypatch, size):
    monkeypatch.setattr("synergy_cli.data.formats.json_formats.BLOCK_BYTES", size)
    rows = np.tile(ROWS, (20, 1))
    lines = [json.dumps(dict(zip(NAMES, row, strict=True))) for row in rows.tolist()]
    np.testing.assert_allclose(explain_rows("\n".join(lines), "rows.jsonl").values, rows, atol=1e-12)


def test_importing_the_reader_keeps_the_csv_field_size_limit():
    code = (
        "import csv; csv.field_size_limit(77); import synergy_cli.data.formats.sources; print(csv.field_size_limit())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "77"


def test_long_fields_are_read_and_the_csv_field_size_limit_is_restored(explain_rows):
    limit = csv.field_size_limit()
    long_id = "x" * (min(limit, 2**20) + 1)
    # The space before the quote selects the csv module instead of polars.
    text = f'age,net income,debt,key\n1,2,3, "{long_id}"\n'
    assert explain_rows(text, id="key").heads["id"].to_list() == [long_id]
    with pytest.raises(SynergyError, match="quote"):
        explain_rows(text + '4,5,6,"unclosed\n', id="key")
    assert csv.field_size_limit() == limit


def test_columns_are_matched_by_name_in_any_order(explain_rows):
    frame = pd.DataFrame(ROWS, columns=NAMES).assign(label='two\nlines, "quoted"', key=[f"00{i}" for i in range(30)])
    result = explain_rows(frame[["label", "debt", "key", "age", "net income"]].to_csv(index=False), id="key")
    np.testing.assert_allclose(result.values, ROWS, atol=1e-12)
    assert result.heads["id"].to_list() == frame["key"].tolist()


@pytest.mark.parametrize("token", ["", "NA", "n/a", "NaN", "null", "#N/A", "None", "?", " ", '""'])
@pytest.mark.parametrize("row_count", [1, 30])
def test_missing_values(explain_rows, token, row_count):
    result = explain_rows("\n".join([*LINES[:row_count], f"1,2,{token}"]))
    np.testing.assert_allclose(result.values[-1], [1, 2, -999])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1,2", "has 2 cells"),
        ("1,2,3,4", "has 4 cells"),
        ("1,two,3", "net income: 'two' is not a number"),
        ("1,2,12%", "debt: '12%' is not a number"),
    ],
)
@pytest.mark.parametrize("position", [1, 12, 30])
def test_an_invalid_row_does_not_fail_other_rows(explain_rows, line, cause, position):
    result = explain_rows("\n".join([*LINES[: position + 1], line, *LINES[position + 1 :]]))
    assert cause in result[position].message
    np.testing.assert_allclose(np.delete(result.values, position, axis=0), ROWS, atol=1e-12)


def test_thousands_separators_require_a_detected_decimal_mark(explain_rows):
    np.testing.assert_allclose(
        explain_rows('a,b,c\n"1,234",0.5,"1,234,567.5"', names=None).values, [[1234, 0.5, 1234567.5]]
    )
    np.testing.assert_allclose(explain_rows("a;b;c\n1,234;0,5;1.234,5", names=None).values, [[1.234, 0.5, 1234.5]])
    assert "decimals or thousands" in explain_rows('a,b,c\n"1,234",5,6', names=None)[0].message
    assert "decimals or thousands" in explain_rows("a;b;c\n1.234;0,5;6", names=None)[0].message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("a,b,c\n", "no rows"),
        ("a,b\n1,2\n", "has 2 columns"),
        ("a,b,c,label\n1,2,3,4\n", "has 4 columns"),
        ("a,a,c\n1,2,3\n", "called 'a'"),
        ("a,b,c\n1,5,2,5,3,5\n1,5,2,5,3,5\n", "decimal commas"),
        ('a,b,c\n1,2,3\n"4,5,6\n7,8,9\n', "quote"),
        ("0,1,2\n3,4,5\n", "`header`"),
        ("7,oops,2\n3,4,5\n", "`header`"),
        (b"PAR1 and then nothing", "can't be read"),
        (b"PK\x03\x04 and then nothing", "can't be read"),
    ],
)
def test_an_invalid_table_is_rejected(explain_rows, content, cause):
    with pytest.raises(SynergyError, match=cause):
        explain_rows(content, names=None)


def test_conflicting_column_orders_require_features(explain_rows, tmp_path):
    (tmp_path / "baseline.csv").write_text("debt,age,net income\n3,1,2\n")
    with pytest.raises(SynergyError, match="different orders"):
        explain_rows(CANONICAL_CSV, names=None, baseline=tmp_path / "baseline.csv")
    for features in (NAMES, str(tmp_path / "rows.csv")):
        result = explain_rows(CANONICAL_CSV, names=None, baseline=tmp_path / "baseline.csv", features=features)
        np.testing.assert_allclose(result.values, ROWS - [1, 2, 3], atol=1e-12)


FRAME = pd.DataFrame(ROWS, columns=NAMES)
WRITERS = {
    "rows.parquet": lambda path: pl.DataFrame(ROWS, schema=NAMES).write_parquet(path),
    "vectors.parquet": lambda path: pl.DataFrame({"x": ROWS.tolist()}).write_parquet(path),
    "records.json": lambda path: FRAME.to_json(path, orient="records", indent=2),
    "columns.json": lambda path: FRAME.to_json(path),
    "split.json": lambda path: FRAME.to_json(path, orient="split"),
    "table.json": lambda path: FRAME.to_json(path, orient="table", index=False),
    "values.json": lambda path: FRAME.to_json(path, orient="values"),
    "lists.json": lambda path: path.write_text(json.dumps(FRAME.to_dict("list"))),
    "rows.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "vectors.jsonl": lambda path: path.write_text("\n".join(json.dumps({"x": row}) for row in ROWS.tolist())),
    "rows.npy": lambda path: np.save(path, np.asfortranarray(ROWS)),
    "rows.npz": lambda path: np.savez(path, ROWS),
    "columns.npz": lambda path: np.savez(path, **FRAME),
    "rows.xlsx": lambda path: FRAME.to_excel(path, engine="xlsxwriter", startrow=2, startcol=1),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_as_a_file_and_in_a_pipe(explain_rows, tmp_path, name):
    WRITERS[name](tmp_path / name)
    np.testing.assert_allclose(explain_rows(tmp_path / name).values, ROWS, atol=1e-12)
    piped = synergy(
        "run",
        model=save_sum_model(tmp_path),
        inputs="-",
        baseline="zeros",
        order=1,
        stdin=(tmp_path / name).read_bytes(),
    )
    np.testing.assert_allclose(piped.table.filter(size=1)["value"], ROWS.ravel(), atol=1e-12)


@pytest.mark.parametrize(
    "rows",
    [
        ROWS,
        ROWS.tolist(),
        FRAME,
        FRAME[NAMES[::-1]],
        FRAME.astype("Float64"),
        pl.DataFrame(ROWS, schema=NAMES),
        pl.DataFrame(ROWS).lazy(),
        {"x": ROWS},
        FRAME.to_dict("records"),
    ],
    ids=lambda rows: type(rows).__name__,
)
def test_values_in_memory(explain_rows, rows):
    np.testing.assert_allclose(explain_rows(rows).values, ROWS, atol=1e-12)


@pytest.mark.parametrize("row", [ROWS[0], ROWS[0].tolist(), FRAME.iloc[0], FRAME.iloc[0].to_dict()], ids=str)
def test_a_single_row_needs_no_batch_axis(explain_rows, row):
    np.testing.assert_allclose(explain_rows(FRAME, baseline=row).values, ROWS - ROWS[0], atol=1e-12)


def test_a_workbook_keeps_full_precision_in_mixed_columns(explain_rows, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "rows.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        for position, row in enumerate([["Report"], NAMES, [1.234567890123e-7, "NA", "2.5"], [], [1, 2, "many"]]):
            sheet.write_row(position, 0, row)
    result = explain_rows(tmp_path / "rows.xlsx")
    np.testing.assert_allclose(result.values[0], [1.234567890123e-7, -999, 2.5], rtol=1e-12)
    assert "'many'" in result[1].message


@pytest.mark.parametrize("valid_count", [3, 100])
def test_invalid_json_lines_do_not_fail_other_rows(explain_rows, valid_count):
    line = json.dumps(dict(zip(NAMES, [1, 2, 3], strict=True)))
    invalid_lines = ["{broken", '{"age": 1, "debt": 3}', '{"age": "old", "net income": 2, "debt": 3}']
    result = explain_rows("\n".join([line] * valid_count + invalid_lines + [line.replace("3", "null")]), "rows.jsonl")
    assert result.heads["status"].to_list() == ["ok"] * valid_count + ["failed"] * 3 + ["ok"]
    assert "net income" in result[valid_count + 1].message
    np.testing.assert_allclose(result.values[-1], [1, 2, -999])


def test_a_pickled_array_is_not_loaded(explain_rows, tmp_path):
    np.save(tmp_path / "rows.npy", ROWS.astype(object))
    with pytest.raises(SynergyError, match="can't be read"):
        explain_rows(tmp_path / "rows.npy")


def test_features_and_id_select_columns_by_index(explain_rows, tmp_path):
    result = explain_rows("5,1,0,7,a\n3,4,1,8,b\n", names=None, features=[3, 0, 1], id=4)
    np.testing.assert_allclose(result.values, [[7, 5, 1], [8, 3, 4]])
    assert result.heads["id"].to_list() == ["a", "b"]
    assert explain_rows("p,q,r,s\n5,1,0,7\n", names=None, features=[3, 0, 1]).features == ("s", "p", "q")
    with pytest.raises(SynergyError, match="has 4 columns"):
        explain_rows("5,1,0,7\n", names=None, features=[4, 0, 1])
    with pytest.raises(SynergyError, match="an array"):
        explain_rows(ROWS, names=None, features=[2, 0, 1])


@pytest.mark.parametrize("suffix", [".csv", ".json", ".npy", ".parquet"])
def test_an_exported_baseline_is_not_permuted_twice(explain_rows, tmp_path, suffix):
    rows, baseline_path = "1;2,5;30\n3;4,5;50\n", tmp_path / f"baseline{suffix}"
    keys = {"names": None, "features": [2, 0, 1], "header": False, "decimal": "comma"}
    expected = explain_rows(rows, baseline="mean", **keys).values
    np.testing.assert_allclose(expected, [[-10, -1, -1], [10, 1, 1]])
    flags = {"model": save_sum_model(tmp_path, None), "features": "2,0,1", "no_header": True}
    assert synergy("baseline", tmp_path / "rows.csv", out=baseline_path, **flags).code == 0
    np.testing.assert_allclose(explain_rows(rows, baseline=baseline_path, **keys).values, expected)


def test_header_resolves_an_ambiguous_first_row(explain_rows):
    np.testing.assert_allclose(explain_rows("0,1,2\n3,4,5\n", header=False).values, [[0, 1, 2], [3, 4, 5]])
    np.testing.assert_allclose(explain_rows("0,1,2\n3,4,5\n", header=True).values, [[3, 4, 5]])
    assert explain_rows("2019,2020,2021\n3,4,5\n", names=None, header=True).features == ("2019", "2020", "2021")


def test_a_short_first_row_without_a_header_is_not_a_title(explain_rows):
    result = explain_rows("red,1,,\nblue,3,4,5\nred,6,7,8\n", features=[1, 2, 3])
    np.testing.assert_allclose(result.values, [[1, -999, -999], [3, 4, 5], [6, 7, 8]])


@pytest.mark.parametrize(
    ("rows", "keys", "expected"),
    [
        ("12.500;1;2", {}, None),
        ("12.500;1;2", {"decimal": "comma"}, 12500),
        ("12.500;1;2", {"decimal": "."}, 12.5),
        ("12.500;0.5;2", {}, 12.5),
        ("12.500;1.234,5;2", {}, 12500),
        ("12.500;0.5;0,5", {}, None),
        ("12,500;1;2", {"decimal": "point"}, 12500),
        ("12.500;1;2\n" + "1;2;3\n" * 300 + "1;2;0,5", {}, None),
        ("12.500\t1\t2", {}, 12.5),
        ("12.500\t1\t2\n" + "1\t2\t3\n" * 300 + "1\t2\t0,5", {}, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_point_before_three_digits(explain_rows, rows, keys, expected):
    result = explain_rows(rows + "\n" + rows.split("\n")[0].replace("12.500", "7"), **keys)
    if expected is None:
        assert "Set `decimal`" in result[0].message
    else:
        assert result.values[0, 0] == expected


@pytest.mark.parametrize("separator", "\t,")
def test_a_decimal_comma_in_a_later_block_rejects_the_file(explain_rows, monkeypatch, separator):
    set_block_size(monkeypatch, 300)
    with pytest.raises(SynergyError, match="other decimal mark"):
        explain_rows(("12.500|1|2\n" + "1|2|3\n" * 300 + '1|2|"0,5"').replace("|", separator))


def test_unused_columns_do_not_make_decimals_ambiguous(explain_rows):
    text = 'age,net income,debt,address,tags\n1.234,0.5,2,192.168.100.200,"1,2"\n'
    np.testing.assert_allclose(explain_rows(text).values, [[1.234, 0.5, 2]])


@pytest.mark.parametrize(
    ("encoding", "keys"),
    [("utf-8", {}), ("cp1252", {}), ("utf-16", {}), ("mac-roman", {"encoding": "mac-roman"})],
)
@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_encodings(explain_rows, tmp_path, encoding, keys, name):
    frame = FRAME.assign(town=["Ely"] * 29 + ["Köln €"])
    is_csv = name.endswith("csv")
    text = frame.to_csv() if is_csv else frame.to_json(orient="records", lines=True, force_ascii=False)
    (tmp_path / "baseline.csv").write_text("age,net income,debt\n0,0,0\n", "utf-8-sig")
    result = explain_rows(text.encode(encoding), name, id="town", baseline=tmp_path / "baseline.csv", **keys)
    assert result.heads["id"].to_list() == frame["town"].tolist()


def test_text_after_an_ascii_sample_is_utf8_or_rejected(explain_rows, monkeypatch):
    set_block_size(monkeypatch, 300)
    text = FRAME.assign(town=["Ely"] * 29 + ["Köln"]).to_csv()
    assert explain_rows(text, id="town").heads["id"][-1] == "Köln"
    with pytest.raises(SynergyError, match="Set `encoding`"):
        explain_rows(text.encode("cp1252"), id="town")
    with pytest.raises(SynergyError, match="not a text encoding"):
        explain_rows(text, encoding="zip")


@pytest.mark.parametrize("repeat_count", [1, 50])
def test_json_text_values_do_not_depend_on_the_file_length(explain_rows, repeat_count):
    keys = ["1.0", "true", "1e3", "7", '"1.50"'] * repeat_count
    lines = [f'{{"age": 1, "net income": 2, "debt": 3, "key": {key}}}' for key in keys]
    result = explain_rows("\n".join(lines), "rows.jsonl", id="key")
    assert result.heads["id"].to_list() == ["1.0", "True", "1000.0", "7", "1.50"] * repeat_count


def test_workbook_cells_without_a_value_fail_their_rows(explain_rows, tmp_path):
    formula_values = [12.125, "#DIV/0!", "", 0, "#N/A"]  # XlsxWriter stores 0 by default
    with xlsxwriter.Workbook(tmp_path / "rows.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(1, 1, [*NAMES, "unused"])
        for row, value in enumerate(formula_values, 2):
            sheet.write_row(row, 1, [1, "0,5", None, "=1/0"])
            sheet.write_formula(row, 3, "=B3*2", value=value)
    result = explain_rows(tmp_path / "rows.xlsx")
    np.testing.assert_allclose(result.values[[0, 4]], [[1, 0.5, 12.125], [1, 0.5, -999]])
    assert "debt: the cell holds the formula error #DIV/0!" in result[1].message
    assert "without a computed value" in result[2].message
    assert "without a computed value" in result[3].message
