"""An autoencoder: the data has no targets, so the task loss gets the inputs instead."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from camels_ext.rehearsal import Rehearsal
from digits import make_encoder, split_digits


def main(capacity: int = 200, epochs: int = 10) -> float:
    torch.manual_seed(0)
    tasks, test = split_digits()
    encoder, decoder = make_encoder(), nn.Sequential(nn.ReLU(), nn.Linear(64, 64))
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=3e-3)

    def reconstruction(z: Tensor, x: Tensor) -> Tensor:
        return F.mse_loss(decoder(z), x)

    rehearsal = Rehearsal(encoder, reconstruction, capacity)
    for task in tasks:
        for _ in range(epochs):
            for x, _ in DataLoader(task, batch_size=32, shuffle=True):
                optimizer.zero_grad()
                rehearsal.observe(x).backward()
                optimizer.step()
        rehearsal.end_task()
    return reconstruction(encoder(test.tensors[0]), test.tensors[0]).item()


if __name__ == "__main__":
    print(f"Squared error on all tasks: {main():.4f}, and {main(capacity=0):.4f} with no memory")
