"""Gradients as flat vectors, and gradients for single samples. Frozen weights have no part."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from camels_ext.replay import evaluating
from camels_train.data import Samples
from camels_train.experiments.models.classifier import Classifier

# These methods constrain the direction of a step, which an adaptive optimiser would then bend.
PLAIN_SGD = {"optimizer": "sgd", "lr": 0.03}


def in_float64(tensor: Tensor) -> Tensor:
    """On the tensor's own device, or on the CPU for MPS, which has no float64."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def read_gradient(model: Classifier) -> Tensor:
    return torch.cat([gradient.reshape(-1) for gradient in model.gradients().values()])


def write_gradient(model: Classifier, flat: Tensor) -> None:
    gradients = model.gradients().values()
    for gradient, part in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
        gradient.copy_(part.view(gradient.shape))


def _gradients(loss: Tensor, weights: dict[str, nn.Parameter]) -> dict[str, Tensor]:
    found = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return dict(zip(weights, found, strict=True))


def gradient_of(loss: Tensor, model: Classifier) -> Tensor:
    return torch.cat([g.reshape(-1) for g in _gradients(loss, model.trainable()).values()])


def random_subset(samples: Samples, count: int) -> Samples:
    return samples.take(torch.randperm(len(samples))[: max(count, 1)].to(samples.y.device))


def sample_gradients(
    model: Classifier, samples: Samples, task: int, objective: Callable[[Tensor, Tensor], Tensor]
) -> Iterator[dict[str, Tensor]]:
    """In eval mode, each sample's gradient of `objective(logits, label)`.

    One by one, since torch.vmap refuses models that are recurrent or that branch on their input.
    """
    weights = model.trainable()
    for x, y in zip(samples.x.split(1), samples.y.split(1), strict=True):
        with evaluating(model):
            gradients = _gradients(objective(model(x, task), y), weights)
        yield gradients
