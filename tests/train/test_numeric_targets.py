"""A fitted number is a mean, and a lone impossible one stops its stage."""

import numpy as np
import pytest

import camels_train
from camels_train import Regressor
from camels_train.data.source import Part
from camels_train.learner import wild_targets
from camels_train.learner.histogram import Histogram
from support.fitted_runs import SMALL, trips

NOISES = {
    "claims": lambda random, n: (random.random(n) < 0.05) * random.gamma(2, 1000, n),
    "lognormal": lambda random, n: random.lognormal(0, 1.5, n),
    "counts": lambda random, n: random.poisson(0.2, n).astype(float),
    "normal": lambda random, n: random.normal(50, 10, n),
}


@pytest.mark.parametrize("noise", NOISES)
def test_predictions_total_what_the_targets_do(noise):
    random = np.random.default_rng(0)
    x = random.normal(size=(12000, 4))
    y = NOISES[noise](random, len(x)) * (1 + (x[:, 0] > 0))
    model = Regressor(**SMALL)
    for rows in np.split(np.arange(len(x)), [10, 3000]):
        model.partial_fit(x[rows], y[rows])
    assert model.predict(x).mean() == pytest.approx(y.mean(), rel=0.005)
    assert model.predict(x[x[:, 0] > 0]).mean() == pytest.approx(y[x[:, 0] > 0].mean(), rel=0.12)


@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize("wild", [999999999, 5000, -9999])
def test_a_lone_wild_target_stops_the_stage_and_is_named(command, rows, wild):
    trips(400).to_csv("first.csv", index=False)
    later = trips(rows, seed=1)
    later.loc[rows - 1, "fare"] = wild
    later.to_csv("later.csv", index=False)
    command("fit run --data first.csv --label-column fare --random-features 32")
    said = command.error("learn run --data later.csv")
    assert f"later.csv, line {rows + 1}, column 'fare': the target {wild} is far" in said
    assert "Stage 2 learned" in command("learn run --data later.csv --keep-outliers").stdout


def test_a_wild_target_stops_a_first_stage_and_an_estimator(tmp_path):
    frame = trips(200)
    frame.loc[[7, 90], "fare"] = 1e7
    with pytest.raises(ValueError, match=r"row 7, column 'fare'.* So is 1 more"):
        camels_train.fit(tmp_path / "run", frame, label_column="fare", **SMALL)
    assert not (tmp_path / "run").exists()
    with pytest.raises(ValueError, match=r"y\[7\]"):
        Regressor(**SMALL).fit(frame[["km"]].fillna(0).to_numpy(), frame["fare"])


@pytest.mark.parametrize(
    ("others", "wild"),
    [
        ([0] * 60, [999999999]),
        ([50], [999999]),
        ([48, 50, 53, 51], [123456]),
        ([0] * 990 + [200, 900, 7000, 40, 3000, 650], [31234567]),
        (range(1000), [1e8, 2e8, 3e8, 4e8]),
    ],
)
def test_a_wild_target_is_found_among_few_or_zeros(others, wild):
    with pytest.raises(ValueError, match=rf"y\[{len(others)}\]"):
        wild_targets.check(Histogram.empty(), Part("data", None, np.r_[others, wild].astype(float)))


def test_a_known_row_does_not_shift_the_row_that_is_named(tmp_path):
    frame = trips(300)
    camels_train.fit(tmp_path, frame[:200], label_column="fare", **SMALL)
    frame.loc[250, "fare"] = 1e7
    with pytest.raises(ValueError, match="row 150, column"):
        camels_train.learn(tmp_path, frame[100:])


@pytest.mark.parametrize("noise", NOISES)
def test_real_tails_rarely_stop_a_stage(noise):
    random, stops = np.random.default_rng(0), 0
    for _ in range(100):
        earlier = Histogram.empty().plus(NOISES[noise](random, 1000))
        try:
            wild_targets.check(earlier, Part("data", None, NOISES[noise](random, 1000)))
        except ValueError:
            stops += 1
    assert stops == 0
