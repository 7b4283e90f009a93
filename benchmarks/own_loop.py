"""`Rehearsal` beside replay written by hand, in a user's loop over five tasks of new classes.

Settings are chosen on validation data with one seed. The best runs on the test data with three
others. Finished runs are kept in --out, so it can be started again.

Needs timm, and the data sets that `own_loop_data.py` reads.
"""

import argparse
import functools
import json
import math
import statistics
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from by_hand import BalancedByHand, ReplayByHand
from camels_ext.rehearsal import Rehearsal
from own_loop_data import Data
from own_loop_work import WORK, Work

TASKS, BATCH, TUNING_SEED, SEEDS = 5, 32, 100, (0, 1, 2)
RATE_FACTORS, LOGIT_WEIGHTS = (1.0, 0.5, 2.0), (0.1, 0.5)
OURS, WITH_MARGIN, BARE = "camels-plus", "no head, with_margin", "no head"
RIVALS = {"DER++": ReplayByHand, "replay with logits": BalancedByHand}


def _learner(row: str, work: Work, encoder: nn.Module, head: nn.Module, weight: float) -> Any:
    if row in RIVALS:
        return RIVALS[row](encoder, head, work.capacity, weight, work.augment)
    options: dict[str, Any] = {"method": "camels-plus", "augment": work.augment}
    if row == OURS:
        return Rehearsal(encoder, F.cross_entropy, work.capacity, head=head, **options)

    def task_loss(z: Tensor, y: Tensor) -> Tensor:
        logits = rehearsal.with_margin(head(z), y) if row == WITH_MARGIN else head(z)
        return F.cross_entropy(logits, y)

    rehearsal = Rehearsal(encoder, task_loss, work.capacity, **options)
    return rehearsal


def accuracy(work: Work, data: Data, row: str, factor: float, weight: float, seed: int) -> float:
    """The final accuracy in %, at ``factor`` times the work's rate. Only rivals use ``weight``."""
    x, y = data.train
    classes, rate = int(y.max()) + 1, factor * work.rate
    torch.manual_seed(seed)
    order = torch.Generator().manual_seed(seed)  # every row gets the same batches
    encoder, head = work.encoder(), nn.Linear(work.width, classes)
    optimizer = work.optimizer([*encoder.parameters(), *head.parameters()], rate)
    learner = _learner(row, work, encoder, head, weight)
    for task in range(TASKS):
        own = (y * TASKS // classes == task).nonzero()[:, 0]
        epochs = [own[torch.randperm(len(own), generator=order)] for _ in range(work.epochs)]
        batches = [rows for epoch in epochs for rows in epoch.split(BATCH)]
        for step, rows in enumerate(batches):
            if work.decays:
                decay = (1 + math.cos(math.pi * step / len(batches))) / 2
                optimizer.param_groups[0]["lr"] = rate * decay
            optimizer.zero_grad()
            loss = learner.observe(x[rows], y[rows])
            if not loss.isfinite():  # the rate is too high
                return 0.0
            loss.backward()
            optimizer.step()
        learner.end_task()
    held = data.validation if seed == TUNING_SEED else data.test
    with torch.no_grad():
        logits = torch.cat([head(encoder.eval()(part)) for part in held.x.split(128)])
    return 100 * (logits.argmax(dim=1) == held.y).float().mean().item()


def measure(name: str, root: Path, out: Path) -> dict[str, list[float]]:
    """Each row's test accuracies on one work."""
    data = functools.cache(lambda: WORK[name].load(root))

    def score(row: str, factor: float, weight: float, seed: int = TUNING_SEED) -> float:
        file = out / f"{name}-{row}-{factor}-{weight}-{seed}.json".replace(" ", "_")
        if not file.exists():
            file.write_text(json.dumps(accuracy(WORK[name], data(), row, factor, weight, seed)))
        return float(json.loads(file.read_text()))

    def tuned(row: str) -> tuple[float, float]:
        """A rival first chooses its weight. Then every row chooses its rate."""
        weight = max(LOGIT_WEIGHTS, key=lambda w: score(row, 1.0, w)) if row in RIVALS else 0.0
        return max(RATE_FACTORS, key=lambda factor: score(row, factor, weight)), weight

    settings = {row: tuned(row) for row in (OURS, *RIVALS)}
    settings[WITH_MARGIN] = settings[BARE] = settings[OURS]
    return {row: [score(row, *chosen, seed) for seed in SEEDS] for row, chosen in settings.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--out", type=Path, default=Path("build/own-loop"))
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    rows = [OURS, *RIVALS, WITH_MARGIN, BARE]
    print(f"| work | {' | '.join(rows)} | lead over the better rival |\n" + "| --- " * 7 + "|")
    for name in given.work:
        found = measure(name, given.data_dir, given.out)
        means = {row: statistics.mean(found[row]) for row in rows}
        cells = [f"{means[row]:.1f} ± {statistics.stdev(found[row]):.1f}" for row in rows]
        lead = means[OURS] - max(means[row] for row in RIVALS)
        print(f"| {name} | {' | '.join(cells)} | {lead:+.1f} |", flush=True)


if __name__ == "__main__":
    main()
