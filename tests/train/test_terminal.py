"""Users' text stays text, in a terminal and in a CSV file."""

import contextlib
import csv
import io
import logging
import re
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from click.testing import CliRunner

from camels_train.cli import camels, terminal
from camels_train.report import cells

BAD = "\x1b[2J\x07\x08\x7f\x9b\u202e\u2066"
CLASSES = [f"a{BAD}b", "c\r=1+1", "-1.5"]
CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
DATA, LATER, RUN = f"first{BAD}.csv", f"later{BAD}.csv", f"run{BAD}"
STARTS = {
    "fit": ["fit", RUN, "--data", DATA, "--random-features", "16"],
    "train": ["train", "--out", RUN, "--data", DATA, "--epochs", "1", "--tasks", "1"],
}


def write(path, classes, category):
    labels = classes * 20
    values = [classes.index(name) + row / 1000 for row, name in enumerate(labels)]
    kinds = [category, "plain"] * (len(labels) // 2)
    frame = pd.DataFrame({f"v{BAD}w": values, f"kind{BAD}s": kinds, "label": labels})
    frame.to_csv(path, index=False, quoting=csv.QUOTE_ALL)


def shown(*arguments, fails=False):
    """With ``color``, click removes no sequence, as on a terminal."""
    with mock.patch.object(terminal, "is_watched", return_value=True):
        result = CliRunner().invoke(camels, arguments, color=True, catch_exceptions=False)
    text = (result.stdout_bytes + result.stderr_bytes).decode()
    assert bool(result.exit_code) == fails, text
    assert not CONTROLS.search(text), text
    return text


@pytest.fixture(params=STARTS)
def started(request, command):
    write(DATA, CLASSES, f"x{BAD}y")
    write(LATER, [f"d{BAD}e", "f\ng"], f"new{BAD}one")
    shown(*STARTS[request.param])
    return request.param


def test_no_command_sends_a_control_character_to_the_terminal(started):
    assert r"a\x1b[2J\x07\x08\x7f\x9b\u202e\u2066b" in shown("evaluate", RUN, DATA)
    assert r"c\r=1+1" in shown("predict", RUN, DATA, "--top-k", "3")
    assert "Warning" in shown("predict", RUN, LATER)
    shown("evaluate", RUN, LATER)
    shown("learn", RUN, "--data", LATER)
    shown(f"--{BAD}", fails=True)
    shown("table", RUN, fails=started == "fit")
    assert r"gone\x1b" in shown("learn", RUN, "--data", f"gone{BAD}.csv", fails=True)
    assert r"later\x1b" in shown("predict", RUN, DATA, LATER, fails=True)


def test_a_class_is_one_cell_of_each_csv_file_and_keeps_its_name(started, command):
    def cells_of(content):
        return list(csv.reader(io.StringIO(content.decode(), newline="")))

    shown("predict", RUN, DATA, "--top-k", "3", "--out", "labels.csv")
    shown("evaluate", RUN, DATA, "--out", "scores.csv")
    written = Path("labels.csv").read_bytes()
    with Path("redirected.csv").open("w") as file, contextlib.redirect_stdout(file):
        camels(["predict", RUN, DATA, "--top-k", "3"], standalone_mode=False)
    assert Path("redirected.csv").read_bytes() == written
    piped = command(f"predict {RUN} {DATA} --top-k 3")
    assert "spelled out" in piped.stderr
    spelled = {r"a\x1b[2J\x07\x08\x7f\x9b" + "\u202e\u2066b", *CLASSES[1:]}
    assert [set(row[1:7:2]) for row in cells_of(piped.stdout_bytes)[1:]] == [spelled] * 60
    assert [set(row[1:7:2]) for row in cells_of(written)[1:]] == [set(CLASSES)] * 60
    assert {row[0] for row in cells_of(Path("scores.csv").read_bytes())[1:]} == set(CLASSES)


@pytest.mark.parametrize("cell", ["=1", " +A1", "-1+A1", "@A", "\r1", "\n=1", "\0=1", "\uff1d1"])
def test_no_cell_starts_a_formula(cell):
    assert list(csv.reader(io.StringIO(cells.as_csv([[cell]]), newline=""))) == [[f"'{cell}"]]


def test_a_crash_and_a_stray_byte_of_a_file_name_are_escaped_too(capsys):
    terminal.show_crash(OSError, OSError(f"{BAD}\udc9b"), None)
    assert capsys.readouterr().err.endswith("\\u2066\\udc9b\n")


def test_a_librarys_log_is_escaped_while_a_command_runs(caplog):
    log = logging.getLogger("a library")
    with terminal.guarded():
        log.warning("\x1b[1mREPORT\x1b[0m from %s", "run\x07")
    log.warning("\x07")
    assert caplog.messages == [r"REPORT from run\x07", "\x07"]
