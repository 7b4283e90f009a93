"""Seeded tables whose first stages are unlike the later ones, in each of the ways that we know."""

from typing import NamedTuple

import numpy as np
import pandas as pd

TWISTS = (
    "plain",
    "sentinel cells",
    "common sentinel",
    "constant at first",
    "nearly still at first",
    "empty at first",
    "scales grow",
    "scales shrink",
    "centre moves",
    "new categories",
    "sorted by a column",
    "sorted by class",
    "tiny first stage",
    "dates",
)


class Table(NamedTuple):
    stages: list[pd.DataFrame]
    test: pd.DataFrame  # drawn like all stages together

    @property
    def whole(self) -> pd.DataFrame:
        return pd.concat(self.stages, ignore_index=True)


def random_table(twist: str, seed: int, rows: int = 3000, test_rows: int = 3000) -> Table:
    random = np.random.default_rng([seed, TWISTS.index(twist)])
    count, width, classes = rows + test_rows, int(random.integers(4, 9)), int(random.integers(2, 6))
    shares = random.dirichlet(np.full(int(random.integers(2, 5)), 3.0))
    if twist == "tiny first stage":
        shares = np.r_[4 / rows, shares * (1 - 4 / rows)]
    stage = random.choice(len(shares), count, p=shares)
    is_first = stage == 0

    # The label depends on these values, and the table shows them in its own units.
    z = random.normal(size=(count, width)) @ (
        np.eye(width) + 0.2 * random.normal(size=(width,) * 2)
    )
    kinds = 120 if twist == "new categories" else 6
    group = np.where(is_first, random.integers(0, 3, count), random.integers(0, kinds, count))
    if twist == "constant at first":
        z[is_first, :2] = 0
    elif twist == "nearly still at first":
        z[is_first, :2] *= 0.01
    elif twist in ("scales grow", "scales shrink"):
        factors = np.geomspace(0.05, 1.5, len(shares))
        z[:, :3] *= (factors if twist == "scales grow" else factors[::-1])[stage, None]
    elif twist == "centre moves":
        z[:, 0] = 0.15 * z[:, 0] + np.linspace(-1.5, 1.5, len(shares))[stage]
    start = pd.Timestamp("2021-01-01") + pd.to_timedelta(random.uniform(0, 900, count), "D")
    hidden = np.tanh(z @ random.normal(size=(width, 8)) / width**0.5 + random.normal(size=8) / 2)
    scores = (
        hidden @ random.normal(size=(8, classes)) + random.normal(size=(kinds, classes))[group] / 2
    )
    if twist == "dates":
        scores[:, 0] += np.sin(2 * np.pi * start.day_of_year / 365) + (start.hour > 12) - 0.5
    label = (scores + 0.1 * random.normal(size=scores.shape)).argmax(axis=1)

    x = z * 10 ** random.uniform(-2, 4, width) + random.choice([0, 50, 2000], width)
    if twist == "sentinel cells":
        cells = random.choice(rows, 3)
        x[cells, random.integers(0, width, 3)] = [999999999, -1e12, 123456789]
    elif twist == "common sentinel":
        x[(random.random(count) < 0.2) & (stage == random.integers(len(shares))), 0] = -99999999
    frame = pd.DataFrame(x).add_prefix("x").assign(group=np.char.add("g", group.astype(str)))
    if twist == "empty at first":
        frame.loc[is_first, ["x0", "x1", "group"]] = None
    elif twist == "dates":
        frame["start"] = start.round("s")
    frame["label"] = label

    train, test = frame[:rows], frame[rows:].reset_index(drop=True)
    if order := {"sorted by a column": "x0", "sorted by class": "label", "dates": "start"}.get(
        twist
    ):
        train, stage = train.sort_values(order), np.sort(stage[:rows])
    stages = [train[stage[:rows] == number] for number in range(len(shares))]
    return Table([each for each in stages if len(each)], test)
