"""How fast the head learns, beside scikit-learn and beside any other checkouts that are named.

Each checkout runs in a process of its own, on one thread, and they take turns.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from torch import Tensor
from torch.nn import functional as F

import camels_train
from camels_ext.head import RidgeHead
from own_process import run_script

_WIDTH, _CLASSES, _MANY, _FEW, _TURNS = 384, 77, 16_384, 385, 2
_MEASURE = "--measure"


def rows(count: int) -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    y = torch.arange(count) % _CLASSES
    return F.normalize(torch.randn(_CLASSES, _WIDTH)[y] + 3 * torch.randn(count, _WIDTH)), y


def seconds(action: Callable[[], object]) -> float:
    """Of a second call, so without imports."""
    action()
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def measure(has_rivals: bool) -> dict[str, float]:
    many, few, head = rows(_MANY), rows(_FEW), RidgeHead(_WIDTH)

    def fit() -> None:
        with tempfile.TemporaryDirectory() as run:
            camels_train.fit(run, few)

    times = {
        f"update, {_MANY:,} rows": seconds(lambda: head.update(*many)),
        "solve": seconds(head.solve),
        f"fit and store, {_FEW} rows": seconds(fit),
    }
    for z, y in (many, few) if has_rivals else ():
        features = head._features(z).double().numpy()
        for name, model, x in [
            ("RidgeClassifier on our features", RidgeClassifier(50), features),
            ("LogisticRegression", LogisticRegression(C=100), z.numpy()),
        ]:
            times[f"{name}, {len(y):,} rows"] = seconds(lambda: model.fit(x, y.numpy()))  # noqa: B023
    return times


def main(checkouts: list[Path]) -> None:
    found: dict[tuple[Path, str], list[float]] = {}
    for _ in range(_TURNS):
        for checkout in checkouts:
            path, rivals = f"{checkout}:{checkout / 'python'}", str(int(checkout == checkouts[0]))
            done = run_script(__file__, _MEASURE, rivals, PYTHONPATH=path, OMP_NUM_THREADS="1")
            done.check_returncode()
            for name, own in json.loads(done.stdout).items():
                found.setdefault((checkout, name), []).append(own)
    for (checkout, name), times in found.items():
        ratio = median(times) / median(found[checkouts[0], name])
        print(f"{checkout.name}: {name}: {median(times):.2f} s, {ratio:.2f}x ours")


if __name__ == "__main__":
    if sys.argv[1:2] == [_MEASURE]:
        print(json.dumps(measure(sys.argv[2] == "1")))
    else:
        main([path.resolve() for path in (Path(__file__).parents[1], *map(Path, sys.argv[1:]))])
