"""PyTorch Lightning, with one fit for each task. Needs the [lightning] extra."""

import lightning
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from camels_ext.integrations.lightning import CamelsCallback
from camels_ext.rehearsal import Rehearsal
from digits import accuracy, make_encoder, split_digits


class Model(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.encoder, self.head = make_encoder(), nn.Linear(64, 10)
        self.rehearsal = Rehearsal(
            self.encoder, F.cross_entropy, capacity, method="camels-plus", head=self.head
        )

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self.rehearsal.observe(*batch)

    def configure_callbacks(self) -> CamelsCallback:
        return CamelsCallback(self.rehearsal)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def main(capacity: int = 200, epochs: int = 10) -> float:
    torch.manual_seed(0)
    tasks, test = split_digits()
    model = Model(capacity)
    for task in tasks:
        trainer = lightning.Trainer(max_epochs=epochs, devices=1, barebones=True)
        trainer.fit(model, DataLoader(task, batch_size=32, shuffle=True))
    return accuracy(nn.Sequential(model.encoder, model.head), test)


if __name__ == "__main__":
    print(f"Accuracy on all tasks: {main():.1%}, and {main(capacity=0):.1%} with no memory")
