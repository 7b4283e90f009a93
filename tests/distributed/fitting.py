"""What each of two ranks, or one process alone, does for test_shared_fits.py."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import camels_train
from camels_ext.head import RidgeHead
from camels_train.data.table import pieces, text_file
from camels_train.distributed import joined
from camels_train.learner.inputs.numbers import Embeddings

SMALL = {"random_features": 128}


def counting(kind, name):
    return mock.patch.object(kind, name, autospec=True, side_effect=getattr(kind, name))


def learn_all(data, out):
    """Gives how much of the work this process did."""
    with (
        mock.patch.object(text_file, "PIECE_BYTES", 8000),
        counting(pieces, "_parse") as parsed,
        counting(Embeddings, "forward") as encoded,
        counting(RidgeHead, "update") as updated,
    ):
        camels_train.fit(out / "embeddings", data / "first.npz", **SMALL)
        for name in ("corrected.npz", "few.npz"):
            camels_train.learn(out / "embeddings", data / name)
        camels_train.fit(out / "table", data / "first.csv", half_life=2000, **SMALL)
        camels_train.learn(out / "table", data / "later.csv")
    rows = [sum(len(call.args[1]) for call in spy.call_args_list) for spy in (encoded, updated)]
    return [parsed.call_count, *rows]


def error_of(action):
    try:
        action()
    except ValueError as error:
        return str(error)


if __name__ == "__main__":
    data, out = map(Path, sys.argv[1:3])
    with joined() as ranks:
        if sys.argv[3:] == ["fail"]:
            if not ranks.is_leader:  # once the leader needs nothing more from it
                RidgeHead.solve = lambda *_, **__: os._exit(3)
            camels_train.learn(out / "embeddings", data / "more.npz")
        found = {"work": learn_all(data, out)}
        own = data / ("first.npz" if ranks.is_leader else "more.npz")
        found["other data"] = error_of(lambda: camels_train.fit(out / "refused", own, **SMALL))
        found["adapt"] = error_of(lambda: camels_train.fit(out / "refused", own, adapt=True))
        found["occupied"] = error_of(lambda: camels_train.fit(out / "table", own))
        if not ranks.is_leader:  # which waits for no other rank
            estimator = camels_train.Classifier(**SMALL).fit([[0], [1]] * 400, [0, 1] * 400)
            found["own"] = estimator.predict([[1]]).tolist()
        (out / f"rank{ranks.rank}.json").write_text(json.dumps(found))
