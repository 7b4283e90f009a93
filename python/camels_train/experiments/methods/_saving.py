"""A method's attributes as a checkpoint holds them: tensors and plain values."""

from typing import Any

from torch import Tensor, nn

from camels_train.copying import copy_of
from camels_train.experiments.models.classifier import Classifier

_WEIGHTS = "camels_weights"  # marks a dict as a module's


def is_foreign_module(value: Any) -> bool:
    """Whether it is a module that `unpacked` could not rebuild from the model."""
    return isinstance(value, nn.Module) and not isinstance(value, Classifier)


def packed(value: Any) -> Any:
    if type(value) is dict:
        return {key: packed(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(packed, value))
    return packed_module(value) if isinstance(value, Classifier) else value


def packed_module(module: nn.Module) -> dict[str, Any]:
    return {
        _WEIGHTS: module.state_dict(),
        "training": [part.training for part in module.modules()],
        "requires_grad": [weight.requires_grad for weight in module.parameters()],
    }


def load_module(module: nn.Module, state: dict[str, Any]) -> None:
    module.load_state_dict(state[_WEIGHTS])
    for part, training in zip(module.modules(), state["training"], strict=True):
        part.training = training
    for weight, requires_grad in zip(module.parameters(), state["requires_grad"], strict=True):
        weight.requires_grad_(requires_grad)


def unpacked(value: Any, model: Classifier) -> Any:
    """On the model's device. A copy of the model keeps the number of classes that it had."""
    if type(value) is dict and _WEIGHTS in value:
        classifier = copy_of(model)
        outputs, width = value[_WEIGHTS]["head.weight"].shape
        classifier.head = nn.Linear(width, outputs, model.head.bias is not None, model.device)
        load_module(classifier, value)
        return classifier
    if type(value) is dict:
        return {key: unpacked(item, model) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(unpacked(item, model) for item in value)
    return value.to(model.device) if isinstance(value, Tensor) else value
