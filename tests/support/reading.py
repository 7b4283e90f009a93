"""Users' data, read as the trainer reads it."""

import torch

from camels_train.config.settings import DataSettings
from camels_train.data import load_dataset
from support.trainers import group

ROWS = [(i * 1000.5 - 3000, i % 3 / 8, ["10", "2", "7"][i % 3]) for i in range(12)]
CLEAN = "größe,b,label\n" + "".join(f"{a},{b},{label}\n" for a, b, label in ROWS)


def load(path, prior=None, stages=1, **settings):
    return load_dataset(group(DataSettings, data=str(path), **settings), prior, stages)


def column(dataset, name, part=None):
    """In the file's own units. Of both parts, sorted, unless one is given."""
    place = dataset.inputs.columns.index(name)
    x = part.x if part else torch.cat([dataset.train.x, dataset.test.x])
    values = x[:, place].double() * dataset.inputs.spread[place] + dataset.inputs.centre[place]
    return values.tolist() if part else sorted(values.tolist())


def summary(dataset):
    return "\n".join(dataset.notes)
