"""DistributedDataParallel. Run it with: torchrun --nproc-per-node 2 examples/distributed.py"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler

from camels_ext.rehearsal import Rehearsal
from digits import accuracy, make_encoder, split_digits


def main(capacity: int = 200, epochs: int = 10) -> float:
    torch.manual_seed(0)
    tasks, test = split_digits()
    encoder = nn.parallel.DistributedDataParallel(make_encoder())
    head = nn.parallel.DistributedDataParallel(nn.Linear(64, 10))
    optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()], lr=3e-3)
    rehearsal = Rehearsal(encoder, F.cross_entropy, capacity, method="camels-plus", head=head)

    for task in tasks:
        sampler: DistributedSampler[int] = DistributedSampler(task)
        loader = DataLoader(task, batch_size=32 // dist.get_world_size(), sampler=sampler)
        for epoch in range(epochs):
            sampler.set_epoch(epoch)
            for x, y in loader:
                optimizer.zero_grad()
                rehearsal.observe(x, y).backward()
                optimizer.step()
        rehearsal.end_task()  # on every rank
    return accuracy(nn.Sequential(encoder.module, head.module), test)


if __name__ == "__main__":
    import torch.distributed.nn  # if it is first imported later, the group can abort the exit

    dist.init_process_group("gloo")
    print(f"Rank {dist.get_rank()}, accuracy on all tasks: {main():.1%}")
    dist.destroy_process_group()
