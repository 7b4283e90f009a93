import json
from html.parser import HTMLParser

import pytest
import torch
from torch.nn import functional as F

import camels_train
from camels_train.report import measures
from support.own_tasks import clusters, encoder, train

HOSTILE = "_<script>$\\nope{$&"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_a_comparison_is_self_contained_and_keeps_names_as_text(command):
    flags = "--scenario split --tasks 2 --epochs 2"
    results = command.train(flags, HOSTILE)
    results["task_names"][0] = results["output_names"][0] = results["config"]["data"] = HOSTILE
    (command.folder / HOSTILE / "results.json").write_text(json.dumps(results))
    other = command.train("--scenario split --tasks 1 --epochs 1 --method sgd --stream", "other")
    assert command(f"report {HOSTILE} other").exit_code == 0

    page = Page(command.folder / "report" / "report.html")
    assert "script" not in page.tags
    assert page.text.count(HOSTILE) >= 5
    assert all(link.startswith(("data:image/png", "#")) for link in page.links)
    assert page.tags.count("img") == len(list((command.folder / "report").glob("*.png"))) == 12
    for run in (results, other):
        assert f"{100 * run['average_accuracy']:.2f}" in page.text


def test_a_folder_without_a_finished_run_is_named(command):
    (command.folder / "empty").mkdir()
    assert "empty holds no finished run" in command.error("report empty")
    command.train("--tasks 1 --epochs 1")
    (command.folder / "run" / "results.json").write_text("{")
    assert "results.json is damaged" in command.error("report run")


def test_a_rotation_drifts_prototypes_and_distorts_nothing():
    expert = F.normalize(torch.tensor([[1.0, 0.1], [1, -0.1], [0, 1]]))
    turned = expert @ torch.tensor([[0.0, 1], [-1, 0]])
    assert measures.distortion(expert, turned) == pytest.approx(0, abs=1e-6)
    assert measures.prototype_drift(expert, turned, torch.tensor([3, 3, 7])) == pytest.approx(1)
    assert measures.distortion(torch.eye(2), torch.eye(2)[[0, 0]]) == 1


def test_subspace_overlaps():
    axes = torch.eye(4)
    overlaps = measures.subspace_overlaps([axes[:2], axes[1:3], axes[3:]])
    torch.testing.assert_close(overlaps, torch.tensor([[1, 0.5, 0], [0.5, 1, 0], [0, 0, 1]]))


def test_a_report_replaces_its_own_files_and_no_others(command):
    command.train("--tasks 1 --epochs 1")
    mine = command.folder / "out" / "theorem.png"
    mine.parent.mkdir()
    mine.write_bytes(b"mine")
    assert "theorem.png was not written by camels" in command.error("report run --out out")
    assert [file.read_bytes() for file in mine.parent.iterdir()] == [b"mine"]
    mine.unlink()
    assert [command("report run --out out").exit_code for _ in range(2)] == [0, 0]


def test_the_stages_that_a_report_leaves_out_are_named_and_no_other_folder(command):
    run = command.folder / "run"
    train(out=run, epochs=1)
    camels_train.learn(run, [clusters([6, 7])], model=encoder, epochs=1)
    (run / "stage-notes").mkdir()
    hints = command("report run").stdout.splitlines()[1:]
    assert [hint.split()[0] for hint in hints] == ["run/stage-2"]
