"""Continual-learning methods, one in each file. This module finds them, and needs no torch."""

import importlib
from typing import Any

from camels_train.errors import UserError

# Each class is in the file of the method's name.
_CLASSES = {
    "agem": "AveragedGem",
    "amal": "AbsoluteMetricAnchoring",
    "ana": "AbsoluteNormAnchoring",
    "camels": "Camels",
    "camels-plus": "CamelsPlus",
    "cls-er": "ComplementaryReplay",
    "derpp": "DarkExperienceReplay",
    "er": "ExperienceReplay",
    "er-ace": "AsymmetricReplay",
    "ewc": "ElasticWeightConsolidation",
    "gem": "Gem",
    "hvcl": "HierarchicalVariationalLearning",
    "hvcl-gr": "WithGenerativeReplay",
    "icarl": "Icarl",
    "joint": "Joint",
    "mas": "MemoryAwareSynapses",
    "ogd": "OrthogonalGradientDescent",
    "sgd": "FineTuning",
    "tlr": "TargetLayerRegularisation",
}
NAMES = tuple(_CLASSES)


def load(name: str) -> Any:
    """The method's class."""
    if name not in _CLASSES:
        raise UserError(f"--method must be one of {', '.join(NAMES)}, got {name}.")
    return getattr(importlib.import_module(f"{__name__}.{name.replace('-', '_')}"), _CLASSES[name])
