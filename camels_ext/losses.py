"""The CAMELS regularisers.

Every function takes raw embeddings, one per row, and normalises them itself. Ẑ below is Z with
unit rows, and R is ``z_ref``: the embeddings that were stored with the replayed samples. R is a
constant, and gets no gradient. A loss is float64 for float64 embeddings, and otherwise float32.

``backend`` is ``"auto"`` (the fused kernels where they are built, else the reference with one
warning), ``"native"`` (the kernels or an error) or ``"reference"``.
"""

import numbers
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor, nn

from camels_ext import _checks, reference
from camels_ext._native import autograd, ops
from camels_ext._native.autograd import Objective

__all__ = [
    "CamelsLoss",
    "CamelsTerms",
    "camels_loss",
    "manifold_loss",
    "orthogonality_loss",
    "projection_loss",
    "subspace_basis",
]

_Backend = Literal["auto", "native", "reference"]
_Reduction = Literal["batch", "pairs"]


class CamelsTerms(NamedTuple):
    """The weighted ``loss`` to train on, and its terms for logging: unweighted and detached."""

    loss: Tensor
    manifold: Tensor
    orthogonality: Tensor
    anchor: Tensor


def _evaluate(
    z_current: Tensor | None,
    z_replay: Tensor | None,
    objective: Objective,
    backend: str,
    with_terms: bool = False,
) -> Any:
    native = _checks.use_native(backend, objective.z_ref)
    if z_current is not None and objective.lambda_orth != 0:
        _checks.warn_if_span_is_full(objective.z_ref)
    if native:
        return autograd.camels_terms(z_current, z_replay, objective, with_terms)
    loss, terms = reference.camels_terms(z_current, z_replay, **objective._asdict())
    return (loss, terms) if with_terms else loss


def manifold_loss(
    z: Tensor,
    z_ref: Tensor,
    task_ids: Tensor | None = None,
    *,
    reduction: _Reduction = "batch",
    backend: _Backend = "auto",
) -> Tensor:
    """How far the cosines between replayed samples of one task have moved: ‖M ∘ (ẐẐᵀ − R̂R̂ᵀ)‖² / m².

    Args:
        z: The replayed samples' embeddings now, of shape (m, D).
        z_ref: Their stored embeddings, of shape (m, D).
        task_ids: Integers of shape (m,). M is 1 where two of them are equal. None means one task.
        reduction: ``"batch"`` divides by m². ``"pairs"`` averages over the same-task pairs i ≠ j,
            so that a weight keeps its meaning as tasks accumulate.
        backend: See the module's description.

    Example:
        >>> z_ref = torch.eye(2)
        >>> manifold_loss(torch.ones(2, 2), z_ref, backend="reference")
        tensor(0.5000)
    """
    _checks.check_matrix("z_ref", z_ref)
    _checks.check_replay("z", z, z_ref, task_ids)
    objective = Objective(z_ref, task_ids, lambda_man=1.0, per_pair=_checks.is_per_pair(reduction))
    loss: Tensor = _evaluate(None, z, objective, backend)
    return loss


def orthogonality_loss(z: Tensor, z_ref: Tensor, *, backend: _Backend = "auto") -> Tensor:
    """How much of the current embeddings lies in the span of the stored ones: ‖ẐQ‖² / B.

    Q is an orthonormal basis of the span of R's rows. With m ≥ D that is generally the whole
    space: the loss is then the constant 1, and a warning names the ways out.

    Args:
        z: The current batch's embeddings, of shape (B, D).
        z_ref: Stored embeddings, of shape (m, D). Duplicate, dependent and zero rows are fine.
        backend: See the module's description.

    Example:
        >>> z_ref = torch.tensor([[3.0, 0.0]])
        >>> orthogonality_loss(torch.ones(1, 2), z_ref, backend="reference")
        tensor(0.5000)
    """
    _checks.check_matrix("z_ref", z_ref)
    _checks.check_current("z", z, z_ref)
    loss: Tensor = _evaluate(z, None, Objective(z_ref, lambda_orth=1.0), backend)
    return loss


@overload
def camels_loss(
    z_current: Tensor,
    z_replay: Tensor,
    z_ref: Tensor,
    task_ids: Tensor | None = None,
    *,
    lambda_man: float = 2.0,
    lambda_orth: float = 1.0,
    lambda_anchor: float = 0.0,
    reduction: _Reduction = "batch",
    return_terms: Literal[False] = False,
    backend: _Backend = "auto",
) -> Tensor: ...


@overload
def camels_loss(
    z_current: Tensor,
    z_replay: Tensor,
    z_ref: Tensor,
    task_ids: Tensor | None = None,
    *,
    lambda_man: float = 2.0,
    lambda_orth: float = 1.0,
    lambda_anchor: float = 0.0,
    reduction: _Reduction = "batch",
    return_terms: Literal[True],
    backend: _Backend = "auto",
) -> CamelsTerms: ...


def camels_loss(
    z_current: Tensor,
    z_replay: Tensor,
    z_ref: Tensor,
    task_ids: Tensor | None = None,
    *,
    lambda_man: float = 2.0,
    lambda_orth: float = 1.0,
    lambda_anchor: float = 0.0,
    reduction: _Reduction = "batch",
    return_terms: bool = False,
    backend: _Backend = "auto",
) -> Tensor | CamelsTerms:
    """``lambda_man * manifold_loss + lambda_orth * orthogonality_loss``, in one operator call.

    Add it to the task loss of the current batch and of the replayed one.

    Args:
        z_current: The current batch's embeddings, of shape (B, D).
        z_replay: The replayed samples' embeddings now, of shape (m, D). m is 0 on the first task.
        z_ref: Their stored embeddings, of shape (m, D).
        task_ids: Their tasks, of shape (m,). None means one task.
        lambda_man: The manifold term's weight. A term of weight 0 is not computed, and reads 0.
        lambda_orth: The orthogonality term's weight.
        lambda_anchor: The weight of a third term, ‖Ẑ_replay − R̂‖² / m, which holds each embedding
            to its own reference. The paper's method leaves it out.
        reduction: As in :func:`manifold_loss`.
        return_terms: Return a :class:`CamelsTerms` instead of the loss alone.
        backend: See the module's description.

    Example:
        >>> z_ref = torch.eye(2, 3)
        >>> terms = camels_loss(torch.ones(1, 3), z_ref, z_ref, return_terms=True)
        >>> terms.loss, terms.manifold, terms.orthogonality
        (tensor(0.6667), tensor(0.), tensor(0.6667))
    """
    _checks.check_batch(z_current, z_replay, z_ref, task_ids)
    objective = Objective(
        z_ref,
        task_ids,
        lambda_man=_checks.check_weight("lambda_man", lambda_man),
        lambda_orth=_checks.check_weight("lambda_orth", lambda_orth),
        lambda_anchor=_checks.check_weight("lambda_anchor", lambda_anchor),
        per_pair=_checks.is_per_pair(reduction),
    )
    result = _evaluate(z_current, z_replay, objective, backend, return_terms)
    if return_terms:
        weighted, terms = result
        return CamelsTerms(weighted, *terms.unbind())
    loss: Tensor = result
    return loss


class CamelsLoss(nn.Module):
    """:func:`camels_loss` as a module, which holds its options. It has no parameters or state.

    Example:
        >>> criterion = CamelsLoss(lambda_man=2.0, lambda_orth=0.5, backend="reference")
        >>> criterion(torch.ones(1, 3), torch.eye(2, 3), torch.eye(2, 3))
        tensor(0.3333)
    """

    def __init__(
        self,
        lambda_man: float = 2.0,
        lambda_orth: float = 1.0,
        *,
        lambda_anchor: float = 0.0,
        reduction: _Reduction = "batch",
        return_terms: bool = False,
        backend: _Backend = "auto",
    ) -> None:
        super().__init__()
        _checks.is_per_pair(reduction)
        _checks.check_backend(backend)
        self.lambda_man = _checks.check_weight("lambda_man", lambda_man)
        self.lambda_orth = _checks.check_weight("lambda_orth", lambda_orth)
        self.lambda_anchor = _checks.check_weight("lambda_anchor", lambda_anchor)
        self.reduction = reduction
        self.return_terms = return_terms
        self.backend = backend

    def _options(self) -> dict[str, Any]:
        names = "lambda_man", "lambda_orth", "lambda_anchor", "reduction", "return_terms", "backend"
        return {name: getattr(self, name) for name in names}

    def forward(
        self, z_current: Tensor, z_replay: Tensor, z_ref: Tensor, task_ids: Tensor | None = None
    ) -> Any:
        return camels_loss(z_current, z_replay, z_ref, task_ids, **self._options())

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())


def _check_truncation(rank: int | None, energy: float | None) -> None:
    if rank is not None and energy is not None:
        raise ValueError(f"give rank or energy, not both; got rank={rank} and energy={energy}")
    if rank is not None and not isinstance(rank, numbers.Integral):
        raise TypeError(f"rank must be an integer, got {type(rank).__name__}")
    if rank is not None and rank < 0:
        raise ValueError(f"rank must not be negative, got {rank}")
    if energy is not None and not 0 < _checks.check_weight("energy", energy) <= 1:
        raise ValueError(f"energy must be above 0 and at most 1, got {energy}")


def subspace_basis(
    z_ref: Tensor,
    *,
    rank: int | None = None,
    energy: float | None = None,
    backend: _Backend = "auto",
) -> Tensor:
    """An orthonormal basis of the span of ``z_ref``'s rows, as the columns of a (D, k) matrix.

    k depends on the values, so call this once per task, outside compiled or captured code. If
    ``z_ref`` is not finite the basis is NaN, and so is any loss that uses it.

    Args:
        z_ref: Stored embeddings, of shape (m, D).
        rank: Keep at most this many directions: the leading singular vectors of R̂.
        energy: Keep the fewest leading directions that hold this share of ‖R̂‖², in (0, 1].
        backend: See the module's description.

    Example:
        >>> z_ref = torch.tensor([[1.0, 0.0, 0.0], [2.0, 0.0, 0.0], [0.0, 0.0, 1.0]])
        >>> subspace_basis(z_ref, backend="reference").shape
        torch.Size([3, 2])
        >>> subspace_basis(z_ref, energy=0.6, backend="reference").shape
        torch.Size([3, 1])
    """
    _checks.check_matrix("z_ref", z_ref)
    _check_truncation(rank, energy)
    z_ref = z_ref.detach()
    if _checks.use_native(backend, z_ref):
        directions: Tensor = ops.span_basis(z_ref)
    else:
        directions = reference.span_basis(z_ref, reference.compute_dtype(z_ref))
    basis = directions[directions.ne(0).any(dim=1)].T
    if (rank is None and energy in (None, 1)) or basis.numel() == 0 or basis.isnan().any():
        return basis

    # On the host: this is once per task, and not every device has float64.
    span = basis.cpu().double()
    coordinates = reference.unit_rows(z_ref.cpu()) @ span
    _, singular_values, rotation = torch.linalg.svd(coordinates, full_matrices=False)
    if energy is not None:
        held = singular_values.square().cumsum(0)
        rank = int((held < (energy - 1e-7) * held[-1]).sum()) + 1  # the slack is for exact ties
    leading: Tensor = span @ rotation[:rank].T
    return leading.to(basis.dtype).to(basis.device)


def projection_loss(z: Tensor, basis: Tensor, *, backend: _Backend = "auto") -> Tensor:
    """:func:`orthogonality_loss` for a basis Q that is already known: ‖ẐQ‖² / B.

    Args:
        z: The current batch's embeddings, of shape (B, D).
        basis: Orthonormal columns, of shape (D, k), as from :func:`subspace_basis`. A constant.
        backend: See the module's description.

    Example:
        >>> projection_loss(torch.ones(1, 4), torch.eye(4, 1), backend="reference")
        tensor(0.2500)
    """
    _checks.check_matrix("z", z)
    _checks.check_matrix("basis", basis, "(D, k)")
    _checks.check_device("basis", basis, "z", z)
    if basis.shape[0] != z.shape[1]:
        raise ValueError(
            f"basis must have the shape ({z.shape[1]}, k), one row for each column of z, "
            f"got {tuple(basis.shape)}"
        )
    if not _checks.use_native(backend, z):
        return reference.projection_term(z, basis, reference.compute_dtype(z))
    loss: Tensor = autograd.projection_term(z, basis)
    return loss
