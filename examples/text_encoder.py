"""Fine-tuning a pretrained text encoder on topics that arrive in pairs.

Needs `transformers`, and downloads a 90 MB model from the Hugging Face hub.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModel, AutoTokenizer

from camels_ext.rehearsal import Rehearsal

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = [
    "soup bread pasta cheese rice salad curry pancakes",
    "tennis rugby hockey golf cricket boxing football volleyball",
    "guitars pianos violins drums trumpets flutes cellos saxophones",
    "rain snow thunder fog wind hail drizzle storms",
    "horses wolves tigers rabbits sheep bears foxes goats",
    "trains buses trams lorries taxis bicycles vans ferries",
]
TEMPLATES = ["Tell me about {}.", "Is there any news on {}?"]


def main(capacity: int = 24, steps: int = 12) -> float:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def batch(topics: range, words: slice) -> tuple[Any, Tensor]:
        pairs = [(word, topic) for topic in topics for word in TOPICS[topic].split()[words]]
        texts = [template.format(word) for template in TEMPLATES for word, _ in pairs]
        tokens = tokenizer(texts, padding=True, return_tensors="pt")
        return tokens, torch.tensor([topic for _, topic in pairs] * len(TEMPLATES))

    encoder, linear = AutoModel.from_pretrained(MODEL).train(), nn.Linear(384, len(TOPICS))

    def head(output: Any) -> Tensor:
        logits: Tensor = linear(output.last_hidden_state[:, 0])
        return logits

    optimizer = torch.optim.Adam(
        [{"params": encoder.parameters(), "lr": 5e-5}, {"params": linear.parameters(), "lr": 1e-2}]
    )
    rehearsal = Rehearsal(
        encoder, F.cross_entropy, capacity, method="camels-plus", head=head, replay_batch=8
    )
    for first in range(0, len(TOPICS), 2):
        tokens, labels = batch(range(first, first + 2), slice(5))
        for _ in range(steps):
            optimizer.zero_grad()
            rehearsal.observe(tokens, labels).backward()
            optimizer.step()
        rehearsal.end_task()

    tokens, labels = batch(range(len(TOPICS)), slice(5, None))
    with torch.no_grad():
        return float((head(encoder.eval()(**tokens)).argmax(dim=1) == labels).float().mean())


if __name__ == "__main__":
    print(f"Accuracy on unseen words: {main():.1%}, and {main(capacity=0):.1%} with no memory")
