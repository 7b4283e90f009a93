"""DistributedDataParallel. Run it with: torchrun --nproc-per-node 2 examples/distributed.py"""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler

from camels_ext.rehearsal import Rehearsal
from digits import accuracy, make_encoder, split_digits


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.head = make_encoder(), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        z = self.encoder(x)
        return z, self.head(z)


def main(capacity: int = 200, epochs: int = 10) -> float:
    torch.manual_seed(0)
    tasks, test = split_digits()
    model = Model()
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    rehearsal = Rehearsal(model.encoder, lambda z, y: F.cross_entropy(model.head(z), y), capacity)

    for task in tasks:
        sampler: DistributedSampler[int] = DistributedSampler(task)
        loader = DataLoader(task, batch_size=32 // dist.get_world_size(), sampler=sampler)
        for epoch in range(epochs):
            sampler.set_epoch(epoch)
            for x, y in loader:
                z, logits = parallel(x)
                optimizer.zero_grad()
                (F.cross_entropy(logits, y) + rehearsal.loss(z)).backward()
                optimizer.step()
        rehearsal.end_task(loader)  # on every rank
    return accuracy(nn.Sequential(model.encoder, model.head), test)


if __name__ == "__main__":
    import torch.distributed.nn  # if it is first imported later, the group can abort the exit

    dist.init_process_group("gloo")
    print(f"Rank {dist.get_rank()}, accuracy on all tasks: {main():.1%}")
    dist.destroy_process_group()
