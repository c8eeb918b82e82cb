import json
import os
import pty
from contextlib import suppress

import pytest

from tests.support.command import QUADRATIC, start_process

HOSTILE_ID = "温度\x1b[2J\x1b[31m\x9b1m\x07\rx"


def start_with_encoding(encoding, *arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONIOENCODING", encoding)
        patch.setenv("TERM", "xterm")
        return start_process(*arguments, options=options)


def run_redirected(encoding, *arguments):
    with start_with_encoding(encoding, *arguments) as process:
        output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output.decode()


def run_on_terminal(encoding, *arguments):
    reader, terminal = pty.openpty()
    with start_with_encoding(encoding, *arguments, stdout=terminal) as process:
        os.close(terminal)
        output = b""
        with suppress(OSError):  # Linux ends a terminal's stream with EIO
            while data := os.read(reader, 2**16):
                output += data
        os.close(reader)
        assert process.wait() == 0, process.stderr.read()
    return output.decode(encoding).replace("\r\n", "\n")


@pytest.fixture
def run_arguments(tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps([{"key": HOSTILE_ID, "x1": 1, "x2": 1, "x3": 1}]))
    inputs = ["--inputs", tmp_path / "rows.json", "--id", "key"]
    return ["run", "--model", QUADRATIC, *inputs, "--baseline", "zeros", "--format"]


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_redirected_text_is_utf8(encoding):
    assert "2ⁿ" in run_redirected(encoding, "methods")


def test_redirected_data_is_unchanged(run_arguments):
    assert HOSTILE_ID in run_redirected("ascii", *run_arguments, "csv")


def test_a_terminal_shows_unencodable_characters_as_escapes():
    assert "2\\u207f" in run_on_terminal("cp1252", "methods")


def test_csv_on_a_terminal_has_no_control_characters(run_arguments):
    output = run_on_terminal("utf-8", *run_arguments, "csv")
    assert "温度\\u001b[2J" in output
    assert output.replace("\n", "").isprintable()


def test_json_on_a_terminal_keeps_its_value(run_arguments):
    output = run_on_terminal("utf-8", *run_arguments, "json")
    assert json.loads(output)["explanations"][0]["id"] == HOSTILE_ID
    assert output.replace("\n", "").isprintable()


def test_a_table_on_a_terminal_escapes_user_styles(run_arguments):
    output = run_on_terminal("utf-8", *run_arguments, "table")
    assert "\x1b[1m" in output
    assert "\\x1b[2J\\x1b[31m\\x9b1m" in output
