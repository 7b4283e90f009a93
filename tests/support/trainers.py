"""The trainer's parts, for tests that step through a run themselves."""

import torch

from camels_train.config.settings import FLAGS
from camels_train.experiments.engine.assembly import assemble
from camels_train.experiments.runs.planning import make_plan
from camels_train.experiments.runs.request import Objects


def group(kind, **changes):
    """One group of settings, at the flags' defaults."""
    return kind.pick({name: flag.default for name, flag in FLAGS.items()} | changes)


def make_trainer(backbone=None, **settings):
    plan = make_plan(settings, Objects(model=backbone))
    return assemble(plan.config, plan.dataset, torch.device("cpu"), backbone)
