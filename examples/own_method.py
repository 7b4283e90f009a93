"""Your own backbone and your own method, compared with ours over three seeds."""

from torch import Tensor, nn

from camels_train import Batch, MemoryMethod, table, train


def backbone() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))


class WeightedReplay(MemoryMethod):
    class Options(MemoryMethod.Options):
        weight: float = 2.0

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        loss = self.task_loss(batch.x, batch.y, batch.task)
        if len(self.memory) > 0:
            x, y, _, tasks = self.memory.sample(self.options.replay_batch)
            loss = loss + self.options.weight * self.task_loss(x, y, tasks)
        return {"loss": loss}


runs = []
for method in (WeightedReplay, "er", "camels-plus"):
    runs += train("digits", scenario="split", model=backbone, method=method, buffer=50, seeds=3)
print(table(runs))
