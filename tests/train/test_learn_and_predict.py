import csv
import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits

import camels_train
from camels_train.experiments.runs.folder import RunFolder

X, Y = load_digits(return_X_y=True)
NAMES = np.array(["zero", "one", "=two()", "three", "four", "five"])
HEADER = [f"p{index}" for index in range(64)]
QUICK = "--epochs 15 --batch-size 32"


def write_table(path, classes, rows=slice(1200), columns=slice(None)):
    chosen = np.isin(Y[rows], classes)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["label", *HEADER][columns])
        for x, y in zip(X[rows][chosen], Y[rows][chosen], strict=True):
            writer.writerow([NAMES[y], *x][columns])


@pytest.fixture
def start(command):
    def train(flags=""):
        write_table(command.folder / "old.csv", [0, 1, 2, 3])
        write_table(command.folder / "new.csv", [3, 4, 5], columns=slice(None, None, -1))
        command.train(f"--data old.csv --tasks 1 {QUICK} {flags}")
        (command.folder / "old.csv").unlink()
        return command.folder / "run"

    return train


def unseen_accuracy(run, classes):
    chosen = np.isin(Y[1200:], classes)
    return np.mean(
        camels_train.load(run).predict(X[1200:][chosen]).labels == NAMES[Y[1200:][chosen]]
    )


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--method camels-plus",
        "--method derpp",
        "--method er-ace",
        "--classifier prototype",
        "--stream",
    ],
)
def test_new_classes_are_learned_and_old_ones_kept(command, start, flags):
    run = start(flags)
    first_stage = {path: path.read_bytes() for path in run.iterdir()}
    assert unseen_accuracy(run, [4, 5]) == 0
    assert "New classes: five, four" in command(f"learn run --data new.csv {QUICK}").output
    assert camels_train.load(run).classes == ["=two()", "one", "three", "zero", "five", "four"]
    assert unseen_accuracy(run, [0, 1, 2]) > 0.8
    assert unseen_accuracy(run, [4, 5]) > 0.8
    assert first_stage == {path: path.read_bytes() for path in first_stage}
    stored = RunFolder(run / "stage-2").read_checkpoint()["method"]["memory"]["stored"]
    assert stored["task_ids"].unique().tolist() == [0, 1]


def test_an_interrupted_stage_leaves_the_model_and_resumes(command, start, monkeypatch):
    run, write = start(), RunFolder.write_checkpoint

    def write_then_interrupt(folder, state):
        write(folder, state)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "write_checkpoint", write_then_interrupt)
        assert "--resume" in command.error("learn run --data new.csv --epochs 3")
    with pytest.warns(UserWarning, match="stage-2 is unfinished"):
        assert len(camels_train.load(run).classes) == 4
    assert "--resume" in command.error("learn run --data new.csv")
    assert command("learn run --resume").exit_code == 0
    assert "nothing to resume" in command("learn run --data ./new.csv --resume").output
    assert "learned last" in command.error("learn run --data new.csv")
    assert list(RunFolder(run).later_stages()) == [2]
    resumed = RunFolder(run / "stage-2").read_results()["losses"]
    (run / "stage-2" / "results.json").unlink()
    command("learn run --data new.csv --epochs 3 --overwrite")
    assert RunFolder(run / "stage-2").read_results()["losses"] == resumed


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--method sgd", "stored no samples"), ("--protocol task", "Only --protocol class")],
)
def test_a_run_that_cannot_learn_more_says_why(command, start, flags, message):
    run = start(flags)
    assert message in command.error("learn run --data new.csv")
    assert not (run / "stage-2").exists()


def test_predictions_for_a_table(command, start):
    run = start()
    write_table(command.folder / "query.csv", [1, 2], rows=slice(1200, None))
    result = command("predict run query.csv --embeddings z.npy")
    rows = list(csv.DictReader(io.StringIO(result.stdout)))
    expected = camels_train.load(run).predict(torch.tensor(X[1200:][np.isin(Y[1200:], [1, 2])]))
    assert [row["label"] for row in rows] == [n.replace("=", "'=") for n in expected.labels]
    assert rows[0]["input"] == "line 2"
    assert np.array_equal(np.load(command.folder / "z.npy"), expected.embeddings)
    assert f"{unseen_accuracy(run, [1, 2]):.2%}" in result.stderr
    assert "z.npy exists" in command.error("predict run query.csv --embeddings z.npy")

    write_table(command.folder / "query.csv", [1], columns=slice(1, -1))
    assert "lacks the column 'p63'" in command.error("predict run query.csv")


def test_predictions_for_images_and_arrays_repeat_the_runs_accuracy(command):
    folder, images = command.folder, (X.reshape(-1, 8, 8) * 15).astype(np.uint8)
    images[0, 0, 0] = 255
    np.savez(
        folder / "d.npz", x_train=images[:900], y_train=Y[:900], x_test=images[-40:], y_test=Y[-40:]
    )
    accuracy = command.train("--data d.npz --tasks 1 --epochs 5")["average_accuracy"]
    for index, (image, label) in enumerate(zip(images[-40:], Y[-40:], strict=True)):
        (folder / "in" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).convert("RGB").save(folder / "in" / str(label) / f"{index}.png")
    assert accuracy > 0.5
    for source in ("d.npz", "in"):
        assert f"40 labelled inputs: {accuracy:.2%}" in command(f"predict run {source}").stderr
    with pytest.raises(ValueError, match=r"shape \(9, 9\), and the model takes \(1, 8, 8\)"):
        camels_train.load(folder / "run").predict(np.zeros((2, 9, 9)))


def test_the_live_logs_match_the_results(command):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    results = command.train("--tasks 2 --epochs 2 --tensorboard")
    lines = (command.folder / "run" / "metrics.jsonl").read_text().splitlines()
    records = [json.loads(line) for line in lines]
    losses = [entry["loss"] for entry in results["losses"]]
    assert [r["losses"]["loss"] for r in records if "losses" in r] == losses
    assert records[-1]["accuracy"]["mean"] == results["average_accuracy"]
    board = EventAccumulator(str(command.folder / "run" / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("losses/loss")] == pytest.approx(losses)


@pytest.mark.parametrize("unit", [1, 255.0])
def test_an_image_file_is_the_array_that_it_was_saved_from(command, unit):
    images = (X[:100].reshape(-1, 8, 8) * 12).astype(np.uint8)
    x = images if unit == 1 else images / unit
    np.savez("d.npz", x_train=x, y_train=Y[:100])
    command.train("--data d.npz --tasks 1 --epochs 1")
    Image.fromarray(images[0]).save("first.png")
    model = camels_train.load("run")
    torch.testing.assert_close(
        model.predict("first.png").embeddings, model.predict(x[:1]).embeddings
    )


def test_learning_does_not_inherit_a_decimal_mark_or_follow_a_lost_stage(command, start):
    run = start("--decimal point")
    assert "forgetting" not in command("learn run --data new.csv --epochs 1").output
    assert RunFolder(run / "stage-2").read_results()["config"]["decimal"] == "auto"
    assert "is a stage" in command.error("learn run/stage-2 --data new.csv")
    (run / "stage-2").rename(run / "stage-3")
    assert "a stage that is gone" in command.error("learn run --data new.csv")
