"""Fine-tunes a sentence encoder on Banking77, while an index of CLINC150 from before stays in use.

Scores are nearest-neighbour accuracies. No label of CLINC150 is used in training. Needs
transformers, DATA/banking77/{train,test}.csv and DATA/clinc150/data_full.json.
"""

import argparse
import csv
import json
import random
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModel, AutoTokenizer

from camels_ext.backends import has_bfloat16
from camels_ext.rehearsal import Rehearsal

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
INDEXED, ANCHORED, STEPS, BATCH, RATE = 3000, 500, 150, 32, 1e-4
Labelled = list[tuple[str, str]]


class Data(NamedTuple):
    banking_index: Labelled
    banking_queries: Labelled
    clinc_index: Labelled
    clinc_queries: Labelled


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.transformer = AutoModel.from_pretrained(MODEL).train()

    def forward(self, texts: list[str]) -> Tensor:
        tokens = self.tokenizer(
            texts, padding=True, truncation=True, max_length=32, return_tensors="pt"
        )
        hidden: Tensor = self.transformer(**tokens).last_hidden_state
        return F.normalize((hidden * tokens["attention_mask"][:, :, None]).sum(dim=1))

    @torch.no_grad()
    def index(self, rows: Labelled) -> Tensor:
        order = torch.tensor([len(text) for text, _ in rows]).argsort()
        z = torch.cat([self.eval()([rows[i][0] for i in part]) for part in order.split(64)])
        return z[order.argsort()]


def read(root: Path, validation: bool) -> Data:
    def banking(part: str) -> Labelled:
        with (root / "banking77" / f"{part}.csv").open(encoding="utf-8", newline="") as file:
            return [(row["text"], row["category"]) for row in csv.DictReader(file)]

    clinc = json.loads((root / "clinc150" / "data_full.json").read_bytes())
    train, shuffled = banking("train"), random.Random(0)
    shuffled.shuffle(train)
    return Data(
        train[:INDEXED],
        train[INDEXED : 2 * INDEXED] if validation else banking("test"),
        shuffled.sample(clinc["train"], INDEXED),
        clinc["val" if validation else "test"],
    )


def _accuracy(index: Tensor, indexed: Labelled, z: Tensor, queries: Labelled) -> float:
    nearest = (z @ index.T).argmax(dim=1).tolist()
    hits = (indexed[row][1] == label for row, (_, label) in zip(nearest, queries, strict=True))
    return 100 * statistics.fmean(hits)


def scores(encoder: Encoder, data: Data, old_index: Tensor) -> list[float]:
    banking = encoder.index(data.banking_index), encoder.index(data.banking_queries)
    return [
        _accuracy(banking[0], data.banking_index, banking[1], data.banking_queries),
        _accuracy(
            old_index, data.clinc_index, encoder.index(data.clinc_queries), data.clinc_queries
        ),
    ]


def fine_tune(
    data: Data, start: Tensor, old_index: Tensor, seed: int, **options: Any
) -> list[float]:
    torch.manual_seed(seed)
    encoder, texts = Encoder(), [text for text, _ in data.clinc_index]
    rehearsal, probe = Rehearsal(encoder, None, **options), Rehearsal(encoder, None, 500)
    rehearsal.end_task([texts[:-500]])
    probe.end_task([texts[-500:]])

    names = sorted({label for _, label in data.banking_index})
    y = torch.tensor([names.index(label) for _, label in data.banking_index])
    centres = nn.Parameter(F.normalize(torch.zeros(len(names), 384).index_add(0, y, start)))
    groups: Any = [{"params": encoder.parameters()}, {"params": [centres], "lr": 1e-3}]
    optimizer = torch.optim.AdamW(groups, RATE, fused=True)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
    for rows in torch.cat([torch.randperm(INDEXED) for _ in range(2)]).split(BATCH)[:STEPS]:
        with torch.autocast("cpu", torch.bfloat16, has_bfloat16(torch.device("cpu"))):
            z = encoder([data.banking_index[row][0] for row in rows])
            loss = F.cross_entropy(20 * z @ F.normalize(centres).T, y[rows]) + rehearsal.loss()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        decay.step()
    return [*scores(encoder, data, old_index), *probe.drift()]


def main(root: Path, validation: bool, seeds: list[int], capacities: list[int]) -> None:
    data, encoder = read(root, validation), Encoder()
    start, old_index = encoder.index(data.banking_index), encoder.index(data.clinc_index)
    print("| anchored | Banking77 | CLINC150, old index | embeddings | cosines | neighbours |")
    print("| --- " * 6 + "|")
    print(
        "| not fine-tuned | {:.1f} | {:.1f} | 0 | 0 | 0 |".format(*scores(encoder, data, old_index))
    )
    for capacity in capacities:
        runs = [fine_tune(data, start, old_index, seed, capacity=capacity) for seed in seeds]
        columns = list(zip(*runs, strict=True))
        cells = [f"{statistics.mean(c):.2f} ± {torch.tensor(c).std():.2f}" for c in columns[:2]]
        cells += [f"{statistics.mean(column):.3f}" for column in columns[2:]]
        print(f"| {capacity} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--validation", action="store_true", help="score held-out training data")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--capacities", type=int, nargs="+", default=[0, ANCHORED])
    given = parser.parse_args()
    main(given.data_dir, given.validation, given.seeds, given.capacities)
