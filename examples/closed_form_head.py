"""`Rehearsal` trains the encoder, and a closed-form head that is carried along answers."""

import torch
from torch import nn
from torch.nn import functional as F

from camels_ext.head import RidgeHead
from camels_ext.rehearsal import Rehearsal
from digits import accuracy, make_encoder, split_digits


def main(carry: bool = True, epochs: int = 5) -> float:
    torch.manual_seed(0)
    tasks, test = split_digits()
    encoder, trained_head = make_encoder(), nn.Linear(64, 10)
    optimizer = torch.optim.Adam([*encoder.parameters(), *trained_head.parameters()], lr=3e-3)
    rehearsal = Rehearsal(
        encoder, F.cross_entropy, 100, method="camels-plus", head=trained_head, lambda_anchor=8
    )
    head = RidgeHead(64, random_features=512)
    embed = torch.no_grad()(encoder)

    for task in tasks:
        x, y = task.tensors
        probe = torch.cat([x, rehearsal.memory.contents().x]) if len(rehearsal.memory) else x
        before = embed(probe)
        for _ in range(epochs):
            for rows in torch.randperm(len(x)).split(32):
                # New rows are anchored too: carrying can only undo a move that is nearly linear.
                moved = F.normalize(encoder(x[rows])) - F.normalize(before[rows])
                loss = rehearsal.observe(x[rows], y[rows]) + 2 * moved.square().sum(dim=1).mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        if carry and rehearsal.tasks_done:
            head.carry(before, embed(probe))
        rehearsal.end_task()
        head.update(embed(x), y)
        head.solve()
    return accuracy(nn.Sequential(encoder, head), test)


if __name__ == "__main__":
    print(f"Accuracy on all tasks: {main():.1%}, and {main(carry=False):.1%} without carrying")
