"""A plain PyTorch loop. The lines marked + are all that CAMELS changes."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from camels_ext.rehearsal import Rehearsal  # +
from digits import accuracy, make_encoder, split_digits


def main(capacity: int = 200, epochs: int = 10) -> float:
    torch.manual_seed(0)
    tasks, test = split_digits()
    encoder, head = make_encoder(), nn.Linear(64, 10)
    model = nn.Sequential(encoder, head)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    rehearsal = Rehearsal(encoder, F.cross_entropy, capacity, method="camels-plus", head=head)  # +

    for task in tasks:
        for _ in range(epochs):
            for x, y in DataLoader(task, batch_size=32, shuffle=True):
                loss = rehearsal.observe(x, y)  # +
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        rehearsal.end_task()  # +
    return accuracy(model, test)


if __name__ == "__main__":
    print(f"Accuracy on all tasks: {main():.1%}, and {main(capacity=0):.1%} with no memory")
