"""Small data for runs of `camels fit`."""

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

X, Y = load_digits(return_X_y=True)
NAMES = np.array(["zero", "one", "=two()", "<b>three", "four", "five", *map(str, range(6, 10))])
SMALL = {"random_features": 128}
TRAIN, TEST = slice(1200), slice(1200, None)


def digits(classes, rows=TRAIN):
    frame = pd.DataFrame(X[rows]).add_prefix("p").assign(label=NAMES[Y[rows]])
    return frame[np.isin(Y[rows], classes)]


def trips(count, cities=("Oslo", "Rome", None), seed=0):
    """Every kind of column, with gaps."""
    random = np.random.default_rng(seed)
    start = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 3e6, count), "s")
    minutes, city = random.integers(5, 60, count), random.choice(np.array(cities, object), count)
    km = random.uniform(1, 20, count)
    return pd.DataFrame(
        {
            "start": start,
            "end": (start + pd.to_timedelta(minutes, "m")).where(random.random(count) > 0.03),
            "city": city,
            "km": np.where(random.random(count) < 0.03, np.nan, km),
            "shared": random.random(count) < 0.5,
            "fare": 1000.25 + 2 * km + minutes / 2 + 20 * (city == "Rome"),
        }
    )
