"""A sentence encoder learns Banking77, while two indexes that it built before stay in use."""

import functools
import json
import random
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar
from xml.etree import ElementTree

import torch
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from torch import Tensor, nn
from torch.nn import functional as F

from fine_tuning.work import ARGUMENTS, Labelled, Part, Term, Work, banking, cranfield

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
STEPS, BATCH, RATE, LENGTH = 60, 16, 2e-4, 64
STORED_SENTENCES, STORED_DOCUMENTS, INDEXED = 400, 100, 3000
QUERIES = {"validation": 800, "test": 1500}


def _by_label(rows: Labelled) -> dict[str, list[str]]:
    texts = defaultdict(list)
    for text, label in rows:
        texts[label].append(text)
    return texts


def _encode(model: Any, texts: list[str]) -> Tensor:
    z: Tensor = model.encode(texts, convert_to_tensor=True)
    return z.clone()  # which leaves inference mode


def _accuracy(model: Any, index: Tensor, indexed: Labelled, queries: Labelled) -> float:
    nearest = (_encode(model, [text for text, _ in queries]) @ index.T).argmax(dim=1).tolist()
    hits = (indexed[row][1] == label for row, (_, label) in zip(nearest, queries, strict=True))
    return 100 * statistics.fmean(hits)


def _judged_queries(root: Path) -> tuple[list[str], Tensor]:
    """Cranfield's queries, and which documents answer each."""
    found = ElementTree.parse(root / "cranfield" / "cran.qry.xml").getroot()
    queries = [" ".join(query.findtext("title", "").split()) for query in found]
    is_relevant = torch.zeros(len(queries), 1400)
    for line in (root / "cranfield" / "cranqrel.trec.txt").read_text().splitlines():
        query, _, document, grade = map(int, line.split())
        is_relevant[query - 1, document - 1] = grade > 0
    return queries, is_relevant


class Sentences(Work):
    columns = "Banking77", "CLINC150", "Cranfield"
    stored_count, replayed = STORED_SENTENCES + STORED_DOCUMENTS, 6
    gram_weight = 400.0
    rivals: ClassVar = {"replay": 0.3, "feature distillation": 3.0}

    def __init__(self, root: Path) -> None:
        shuffled = random.Random(0)
        train = banking(root, "train")
        held_out, intents = train[: QUERIES["validation"]], _by_label(train[2000:])
        self.banking_index = [(text, label) for label, own in intents.items() for text in own[:5]]
        self.banking = {"validation": held_out, "test": banking(root, "test")[: QUERIES["test"]]}
        short = [[text for text in own[5:] if len(text) <= 80] for own in intents.values()]
        rounds = (shuffled.sample(short, BATCH) for _ in range(4 * STEPS))
        pairs = [shuffled.sample(own, 2) for intents_of_one in rounds for own in intents_of_one]
        self.pairs = Dataset.from_list([{"anchor": a, "positive": b} for a, b in pairs])

        clinc = json.loads((root / "clinc150" / "data_full.json").read_bytes())
        self.clinc_index = shuffled.sample(clinc["train"], INDEXED)
        self.clinc = {
            "validation": shuffled.sample(clinc["val"], QUERIES["validation"]),
            "test": shuffled.sample(clinc["test"], QUERIES["test"]),
        }
        documents, titles = cranfield(root, "text"), cranfield(root, "title")
        self.queries, self.is_relevant = _judged_queries(root)

        some = shuffled.sample(range(len(documents)), STORED_DOCUMENTS)
        sentences, same = self.clinc_index[:STORED_SENTENCES], _by_label(self.clinc_index)
        self.stored = [text for text, _ in sentences] + [documents[row] for row in some]
        # Only replay gets these: another sentence of the same intent, or the document's title.
        self.partners = [same[label][-1] for _, label in sentences] + [titles[row] for row in some]

        model = self.model()
        self.old_clinc = _encode(model, [text for text, _ in self.clinc_index])
        self.old_cranfield = _encode(model, documents)

    def model(self) -> Any:
        model = SentenceTransformer(MODEL, device="cpu")
        model.max_seq_length = LENGTH
        return model

    def trainer(self, model: nn.Module, mixin: type, **arguments: Any) -> Callable[..., Any]:
        given = SentenceTransformerTrainingArguments(
            max_steps=STEPS,
            learning_rate=RATE,
            per_device_train_batch_size=BATCH,
            **ARGUMENTS | arguments,
        )
        kind = type("Trainer", (mixin, SentenceTransformerTrainer), {})
        loss = MultipleNegativesRankingLoss(model)
        return functools.partial(kind, model, given, self.pairs, loss=loss)

    def rival(self, name: str, model: Any) -> Term:
        def embed(texts: list[str], rows: Tensor) -> Tensor:
            z: Tensor = model(model.preprocess([texts[row] for row in rows]))["sentence_embedding"]
            return z

        def contrast(rows: Tensor) -> Tensor:
            logits = 20 * embed(self.stored, rows) @ embed(self.partners, rows).T
            return F.cross_entropy(logits, torch.arange(len(rows)))

        if name == "replay":
            return contrast
        frozen = _encode(model, self.stored)

        def distance(rows: Tensor) -> Tensor:
            model.eval()
            z = embed(self.stored, rows)
            model.train()
            return (z - frozen[rows]).square().sum(dim=1).mean()

        return distance

    def _ndcg(self, model: Any, part: Part) -> float:
        """At 10. A third of the queries are for validation."""
        rows = [n for n in range(len(self.queries)) if (n % 3 == 0) == (part == "validation")]
        found = _encode(model, [self.queries[row] for row in rows]) @ self.old_cranfield.T
        is_relevant, discounts = self.is_relevant[rows], 1 / torch.arange(2, 12).log2()
        gains = is_relevant.gather(1, found.topk(10).indices) @ discounts
        return 100 * (gains / (is_relevant.topk(10).values @ discounts)).mean().item()

    def scores(self, model: Any, part: Part) -> list[float]:
        new_index = _encode(model, [text for text, _ in self.banking_index])
        return [
            _accuracy(model, new_index, self.banking_index, self.banking[part]),
            _accuracy(model, self.old_clinc, self.clinc_index, self.clinc[part]),
            self._ndcg(model, part),
        ]

    def merit(self, scores: list[float]) -> float:
        return scores[0] + (scores[1] + scores[2]) / 2
