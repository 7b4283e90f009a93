"""Gradients as flat vectors, and gradients for single samples."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from camels_train.data import Samples
from camels_train.model import Classifier

# These methods constrain the direction of a step, which an adaptive optimiser would then bend.
PLAIN_SGD = {"optimizer": "sgd", "lr": 0.03}
_FLOATS_AT_ONCE = 2**22


def gradients_in(model: Classifier) -> list[Tensor]:
    return [weight.grad for weight in model.parameters() if weight.grad is not None]


def read_gradient(model: Classifier) -> Tensor:
    return torch.cat([gradient.reshape(-1) for gradient in gradients_in(model)])


def write_gradient(model: Classifier, flat: Tensor) -> None:
    gradients = gradients_in(model)
    for gradient, part in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
        gradient.copy_(part.view(gradient.shape))


def gradient_of(loss: Tensor, model: Classifier) -> Tensor:
    return torch.cat([g.reshape(-1) for g in torch.autograd.grad(loss, list(model.parameters()))])


def random_subset(samples: Samples, count: float) -> Samples:
    return samples.take(torch.randperm(len(samples))[: max(int(count), 1)].to(samples.y.device))


def sample_gradients(
    model: Classifier, samples: Samples, task: int, objective: Callable[[Tensor, Tensor], Tensor]
) -> Iterator[dict[str, Tensor]]:
    """In eval mode, the gradients of `objective(logits, label)`, for a few samples at a time."""
    weights = {name: weight.detach() for name, weight in model.named_parameters()}

    def of_one(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return objective(torch.func.functional_call(model, weights, (x[None], task)), y[None])

    of_many = torch.func.vmap(torch.func.grad(of_one), in_dims=(None, 0, 0))
    at_once = max(_FLOATS_AT_ONCE // sum(weight.numel() for weight in weights.values()), 1)
    for x, y in zip(samples.x.split(at_once), samples.y.split(at_once), strict=True):
        with model.evaluating():
            gradients = of_many(weights, x, y)
        yield gradients
