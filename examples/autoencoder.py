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

    # This task loss is about a hundredth of a cross-entropy, and the weights shrink with it.
    rehearsal = Rehearsal(encoder, reconstruction, capacity, lambda_man=0.02, lambda_orth=0.001)
    for task in tasks:
        loader = DataLoader(task, batch_size=32, shuffle=True)
        for _ in range(epochs):
            for x, _ in loader:
                z = encoder(x)
                optimizer.zero_grad()
                (reconstruction(z, x) + rehearsal.loss(z)).backward()
                optimizer.step()
        rehearsal.end_task(x for x, _ in loader)
    return reconstruction(encoder(test.tensors[0]), test.tensors[0]).item()


if __name__ == "__main__":
    print(f"Squared error on all tasks: {main():.4f}, and {main(capacity=0):.4f} with no memory")
