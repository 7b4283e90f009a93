import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import doc_tables
from camels_ext import losses

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_drop_in_example_trains_the_encoder():
    _, example = examples(README)
    assert len([line for line in example.splitlines() if line.strip()]) <= 10
    names = {}
    exec(example, names)
    assert names["loss"] > 0
    assert names["encoder"].weight.grad.abs().sum() > 0


def test_both_uses_of_the_losses_on_tokens_run():
    _, gram, anchor, _ = examples(ROOT / "docs" / "losses.md")
    weight = torch.randn(3, 8, requires_grad=True)
    x, mask = torch.randn(2, 5, 3), torch.tensor([[1] * 5, [1, 1, 0, 0, 0]])
    names = {
        "model": lambda x, **_: SimpleNamespace(last_hidden_state=x @ weight),
        "teacher": lambda x: SimpleNamespace(last_hidden_state=x),
        "stored": torch.randn(2, 5, 8).bfloat16(),
    }
    names |= {"pixels": x, "input_ids": x, "attention_mask": mask, "task_loss": 0, "torch": torch}
    for example in (gram, anchor):
        exec(example, vars(losses).copy(), names)
        assert torch.autograd.grad(names["loss"], weight)[0].abs().sum() > 0


def test_the_python_guide_trains_with_our_method_and_with_its_own():
    (ours,) = examples(ROOT / "docs" / "train.md")
    (own,) = examples(ROOT / "docs" / "methods.md")
    names = {"__name__": __name__}
    exec(ours, names)
    assert names["results"]["average_accuracy"] > 0.9
    exec(own, names)
    assert names["results"]["config"]["options"] == {"strength": 0.5}
    assert names["results"]["accuracy_matrix"][0][0] > 0.9


def test_the_readmes_first_example_prints_what_it_says(capsys):
    example = examples(README)[0]
    exec(example, {})
    stated = float(re.search(r"# (0\.\d+)", example)[1])
    assert float(capsys.readouterr().out) == pytest.approx(stated, abs=0.01)


@pytest.mark.integrations
def test_the_example_of_tags_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = examples(ROOT / "docs" / "published.md")
    names = {}
    exec(example, names)
    assert set(names["labels"][0]) == {"cancel", "card"}


def test_the_estimators_examples_learn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    usual, own = examples(ROOT / "docs" / "estimators.md")
    names = {}
    exec(usual, names)
    assert names["model"].score(names["x"], names["y"]) > 0.9
    exec(own, names)
    assert names["model"].predict(["edde"]).tolist() == ["de"]


def test_the_heads_examples_tell_their_classes_apart():
    names = {}
    for example in examples(ROOT / "docs" / "head.md"):
        exec(example, names)
    assert names["logits"].argmax(dim=1).tolist() == list(range(6))
    assert names["probabilities"].argmax(dim=1).tolist() == list(range(6))


@pytest.mark.integrations
@pytest.mark.parametrize(
    "number",
    [
        pytest.param(2, id="language", marks=pytest.mark.datasets),
        pytest.param(3, id="sentences", marks=pytest.mark.datasets),
        pytest.param(4, id="vision"),
    ],
)
def test_each_example_of_fine_tuning_trains_under_the_anchor(number, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    exec(examples(ROOT / "docs" / "fine-tuning.md")[number], names)
    assert 1e-4 < names["rehearsal"].terms["anchor"] < 1


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@pytest.mark.parametrize("name", ["results.md", "methods.md"])
def test_tables_are_those_that_were_measured(name):
    page = (ROOT / "docs" / name).read_text(encoding="utf-8")
    assert doc_tables.TABLE.search(page)
    assert doc_tables.with_tables(page) == page, "run `make doc-tables`"


@pytest.mark.parametrize("name", sorted(file.stem for file in ROOT.glob("docs/measured/*.csv")))
def test_tables_were_measured_with_todays_presets(name):
    preset = doc_tables.BENCHMARKS[name]
    stated = {
        (row, seed): own for row, own in preset.rows().items() for seed in range(preset.seeds)
    }
    measured = {(score.row, score.seed): score.settings for score in doc_tables.measured(name)}
    for settings in measured.values():
        settings.pop("precision", None)  # which the device chooses
    assert measured == stated
