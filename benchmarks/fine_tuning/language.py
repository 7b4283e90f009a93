"""A causal language model learns Banking77's intents under LoRA, and should still read prose."""

import functools
import math
import random
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, ClassVar

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

from fine_tuning.work import ARGUMENTS, Part, Term, Work, banking, cranfield

STORED, LENGTH, SCORED, BATCH = 128, 32, 32, 4


def _python_prose() -> list[str]:
    """The distinct paragraphs of the language reference that are not code or tables."""
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    prose = {" ".join(part.split()) for part in paragraphs if part[:1].isalpha()}
    return sorted(text for text in prose if "***" not in text and "---" not in text)


class Language(Work):
    columns = "Banking77", "Python's docs", "Cranfield"
    stored_count, replayed = STORED, 4
    rivals: ClassVar = {"replay": 1.0, "KL": 0.3}

    def __init__(self, root: Path, name: str, steps: int, rate: float) -> None:
        self.name, self.steps, self.rate = name, steps, rate
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.collator = DataCollatorForLanguageModeling(self.tokenizer, mlm=False)

        train, test = self._intents(root, "train"), self._intents(root, "test")
        prose, other = self._passages(_python_prose()), self._passages(cranfield(root, "text"))
        self.train, self.stored = train[2 * SCORED :], self.collator(prose[:STORED])
        self.held_out = {
            "validation": [train[: 2 * SCORED], prose[STORED:][:SCORED], other[:SCORED]],
            "test": [test[: 2 * SCORED], prose[-SCORED:], other[-SCORED:]],
        }

    def _intents(self, root: Path, part: str) -> list[dict[str, list[int]]]:
        texts = [f"{text}\nIntent: {intent}" for text, intent in banking(root, part)[:2000]]
        return [{"input_ids": ids} for ids in self.tokenizer(texts).input_ids if len(ids) <= 40]

    def _passages(self, texts: list[str]) -> list[dict[str, list[int]]]:
        found = self.tokenizer(texts, truncation=True, max_length=LENGTH).input_ids
        distinct = sorted({tuple(ids) for ids in found if len(ids) == LENGTH})
        random.Random(0).shuffle(distinct)
        return [{"input_ids": list(ids)} for ids in distinct]

    def model(self) -> Any:
        model = AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32)
        adapters = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32)
        return get_peft_model(model, adapters)

    def trainer(self, model: nn.Module, mixin: type, **arguments: Any) -> Callable[..., Any]:
        given = TrainingArguments(
            max_steps=self.steps,
            learning_rate=self.rate,
            per_device_train_batch_size=BATCH,
            **ARGUMENTS | arguments,
        )
        kind = type("Trainer", (mixin, Trainer), {})
        return functools.partial(kind, model, given, self.collator, self.train)

    def rival(self, name: str, model: Any) -> Term:
        ids = self.stored["input_ids"]
        if name == "replay":
            return lambda rows: model(input_ids=ids[rows], labels=ids[rows]).loss

        # The cheapest teacher: the frozen model's last states are kept, and its head is applied.
        inner = model.get_base_model()
        head = inner.get_output_embeddings().weight.detach()
        with torch.no_grad():
            states = torch.cat([inner.eval().base_model(part)[0] for part in ids.split(8)])

        def divergence(rows: Tensor) -> Tensor:
            model.eval()
            now = model(input_ids=ids[rows]).logits.log_softmax(dim=2).flatten(0, 1)
            model.train()
            then = F.linear(states[rows], head).log_softmax(dim=2).flatten(0, 1)
            return F.kl_div(now, then, reduction="batchmean", log_target=True)

        return divergence

    @torch.no_grad()
    def _perplexity(self, model: Any, rows: list[dict[str, list[int]]]) -> float:
        rows = sorted(rows, key=lambda row: len(row["input_ids"]))
        total, count = 0.0, 0
        for start in range(0, len(rows), 8):
            batch = self.collator(rows[start : start + 8])
            predicted = int((batch["labels"][:, 1:] != -100).sum())
            total += predicted * model.eval()(**batch).loss.item()
            count += predicted
        return math.exp(total / count)

    def scores(self, model: Any, part: Part) -> list[float]:
        return [self._perplexity(model, rows) for rows in self.held_out[part]]

    def merit(self, scores: list[float]) -> float:
        return -scores[0] * scores[1]
