import io
import re

import numpy as np
import pandas as pd
import pytest

import camels_train
from camels_train import metrics
from camels_train.experiments import methods

X = np.random.default_rng(0).uniform(-1, 1, (200, 2)).astype(np.float32)
Y = 5000 + 300 * X[:, 0].astype(float)
FARES = pd.DataFrame({"distance": X[:, 0], "noise": X[:, 1], "fare": Y})
FLAGS = "--data d.csv --label-column fare --target regression"


def test_the_error_is_in_the_targets_own_units(command):
    FARES[:150].to_csv("d.csv", index=False)
    FARES[150:].to_csv("t.csv", index=False)
    assert "give --target regression" in command.error("train --data d.csv --label-column fare")
    results = command.train(f"{FLAGS} --test-data t.csv --epochs 40")
    predicted = command("predict run t.csv")
    error = np.abs(pd.read_csv(io.StringIO(predicted.stdout))["value"] - Y[150:]).mean()
    assert results["average_error"] == pytest.approx(error, rel=1e-3)
    assert error < 30  # where the median is off by 150
    assert f"Mean absolute error on the 50 labelled inputs: {error:.4g}" in predicted.stderr
    assert f"{error:.4g}" in camels_train.table("run")
    command("report run")
    page = (command.folder / "run" / "report" / "report.html").read_text(encoding="utf-8")
    assert f"{error:.4g}" in page
    assert "accuracy" not in re.sub(r"base64,[^\"]*", "", page).lower()

    assert "Average error" in command("learn run --data t.csv --epochs 40").output
    assert np.abs(camels_train.load("run").predict(FARES).values.numpy() - Y).mean() < 30
    with pytest.raises(ValueError, match="cannot be compared"):
        camels_train.table(["run", camels_train.train(tasks=1, epochs=1)])


GENERATORS = {"tlr": {"generator_steps": 100}, "hvcl-gr": {"generator_steps": 30, "generated": 200}}


@pytest.mark.parametrize("method", sorted(set(methods.NAMES) - {"er-ace", "icarl"}))
def test_every_method_learns_a_number(method):
    options = {"samples": 20} if method in ("ewc", "mas") else GENERATORS.get(method, {})
    results = camels_train.train(
        (X, Y),
        target="regression",
        time_order=True,
        tasks=2,
        epochs=25,
        method=method,
        lr=3e-3,
        **options,
    )
    assert results["average_error"] < 90


def test_a_stream_of_numbers_and_categories():
    frame = FARES.assign(city=["Oslo", "Lima"] * 100)
    results = camels_train.train(
        frame, label_column="fare", target="regression", stream=True, epochs=20, batch_size=32
    )
    assert results["average_error"] < 90
    assert results["boundaries"]["false"] == []


@pytest.mark.parametrize(
    "flags", ["--method er-ace", "--classifier prototype", "--protocol task", "--scenario split"]
)
def test_what_needs_classes_says_so(command, flags):
    FARES.to_csv("d.csv", index=False)
    assert f"{flags} needs classes" in command.error(f"train {FLAGS} {flags}")


def test_a_rising_error_is_forgetting():
    found = metrics.summarise([[1, 9, 9], [4, 2, 9], [3, 6, 3]], metrics.ERROR)
    assert found == {"average_error": 4, "forgetting": 3, "backward_transfer": -3}
