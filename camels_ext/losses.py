"""The CAMELS regularisers.

Every function takes raw embeddings, one per row, and normalises them itself. :func:`manifold_loss`
and :func:`anchor_loss` also take tokens, of shape (B, N, D). Ẑ below is Z with unit rows, and R is
``z_ref``: the stored embeddings, or a teacher's. R is a constant, and gets no gradient. A loss is
float64 for float64 embeddings, and otherwise float32.

``backend`` is ``"auto"`` (the fused kernels where they are built, else the reference with one
warning), ``"native"`` (the kernels or an error) or ``"reference"``.
"""

from typing import Any, Literal, NamedTuple, get_args, overload

import torch
from torch import Tensor, nn

from camels_ext import _checks, _means, reference
from camels_ext._native import ops, paths
from camels_ext._native.autograd import Objective

__all__ = [
    "AnchorLoss",
    "CamelsLoss",
    "CamelsTerms",
    "ManifoldLoss",
    "anchor_loss",
    "camels_loss",
    "manifold_loss",
    "orthogonality_loss",
    "projection_loss",
    "subspace_basis",
]

_Backend = Literal["auto", "native", "reference"]
_Reduction = Literal["batch", "pairs"]
_ManifoldReduction = Literal["batch", "pairs", "none"]
_AnchorReduction = Literal["mean", "none"]
_REDUCTIONS = get_args(_Reduction)
_MANIFOLD_REDUCTIONS, _ANCHOR_REDUCTIONS = get_args(_ManifoldReduction), get_args(_AnchorReduction)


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
        return paths.camels_terms(z_current, z_replay, objective, with_terms)
    loss, terms = reference.camels_terms(z_current, z_replay, **objective._asdict())
    return (loss, terms) if with_terms else loss


def manifold_loss(
    z: Tensor,
    z_ref: Tensor,
    task_ids: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    reduction: _ManifoldReduction = "batch",
    backend: _Backend = "auto",
) -> Tensor:
    """How far the cosines within each group have moved: the squares of ẐẐᵀ − R̂R̂ᵀ.

    For rows, a group is a task, and the value is ‖M ∘ (ẐẐᵀ − R̂R̂ᵀ)‖² / m². For tokens, a group is
    a sample, and the value is the mean over all pairs of unmasked tokens within a sample, the
    diagonal included. That is Gram anchoring.

    Args:
        z: The embeddings now: rows of shape (m, D), or tokens of shape (B, N, D).
        z_ref: Their references, of the same shape but for the width, which may be any.
        task_ids: For rows, integers of shape (m,). M is 1 where two of them are equal. None means
            one task. Tokens have no tasks, so for them the third argument is the mask.
        mask: For tokens, of shape (B, N): True or 1 where a token counts.
        reduction: ``"batch"`` gives the value above. ``"pairs"`` averages over the pairs i ≠ j
            within a group, so that a weight keeps its meaning as tasks accumulate. ``"none"`` gives
            each sample's own mean, of shape (B,), or each row's squares over m, of shape (m,).
        backend: See the module's description.

    Example:
        >>> manifold_loss(torch.ones(2, 2), torch.eye(2), backend="reference")
        tensor(0.5000)
        >>> student, teacher = torch.ones(2, 2, 3), torch.eye(2, 8).expand(2, 2, 8)
        >>> mask = torch.tensor([[1, 1], [0, 0]])
        >>> manifold_loss(student, teacher, mask=mask, reduction="none", backend="reference")
        tensor([0.5000, 0.0000])
    """
    _checks.check_rows_or_tokens(z, z_ref)
    _checks.check_choice("reduction", reduction, _MANIFOLD_REDUCTIONS)
    if z.ndim == 2:
        if mask is not None:
            raise ValueError("mask is for tokens of shape (B, N, D). For rows, pass z[mask].")
        _checks.check_task_ids(task_ids, "z", z)
        return _means.manifold_of_rows(
            z, z_ref, task_ids, reduction, _checks.use_native(backend, z)
        )
    if task_ids is not None:
        if mask is not None or (isinstance(task_ids, Tensor) and task_ids.ndim == 1):
            raise ValueError(
                "task_ids is for rows. With tokens, each sample is a group of its own."
            )
        mask = task_ids
    mask = _checks.check_mask(mask, z)
    return _means.manifold_of_tokens(z, z_ref, mask, reduction, _checks.use_native(backend, z))


def anchor_loss(
    z: Tensor,
    z_ref: Tensor,
    *,
    mask: Tensor | None = None,
    center: Tensor | None = None,
    scale: Tensor | None = None,
    reduction: _AnchorReduction = "mean",
    backend: _Backend = "auto",
) -> Tensor:
    """How far each embedding has turned from its reference: the mean of ‖ẑ − r̂‖².

    ẑ and r̂ are the unit vectors of (z − center) / scale and (z_ref − center) / scale.

    Args:
        z: The embeddings now: rows of shape (m, D), or tokens of shape (B, N, D).
        z_ref: Their references, of the same shape and of any float type.
        mask: Of shape (m,) or (B, N): True or 1 where an embedding counts.
        center: A constant of shape (D,), such as the references' mean. None means 0.
        scale: A constant of shape (D,) with no zero in it, such as their spread. None means 1.
        reduction: ``"mean"`` averages over all that count. ``"none"`` gives a value for each row,
            of shape (m,), or the mean over each sample's tokens, of shape (B,).
        backend: See the module's description.

    Example:
        >>> z, z_ref = torch.tensor([[11.0, 10.0]]), torch.tensor([[10.0, 11.0]])
        >>> anchor_loss(z, z_ref, backend="reference")
        tensor(0.0090)
        >>> anchor_loss(z, z_ref, center=torch.tensor([10.0, 10.0]), backend="reference")
        tensor(2.)
    """
    _checks.check_rows_or_tokens(z, z_ref)
    _checks.check_same_shape("z", z, z_ref)
    _checks.check_choice("reduction", reduction, _ANCHOR_REDUCTIONS)
    mask = _checks.check_mask(mask, z)
    center = _checks.check_columns("center", center, z)
    scale = _checks.check_columns("scale", scale, z)
    return _means.anchor(z, z_ref, mask, center, scale, reduction, _checks.use_native(backend, z))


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
    _checks.check_floats("z_ref", z_ref)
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
        per_pair=_checks.check_choice("reduction", reduction, _REDUCTIONS) == "pairs",
    )
    result = _evaluate(z_current, z_replay, objective, backend, return_terms)
    if return_terms:
        weighted, terms = result
        return CamelsTerms(weighted, *terms.unbind())
    loss: Tensor = result
    return loss


class _LossModule(nn.Module):
    """A loss function as a module. ``_OPTIONS`` names the attributes that it is called with."""

    _OPTIONS: tuple[str, ...] = ("reduction", "backend")

    def __init__(self, reduction: str, reductions: tuple[str, ...], backend: str) -> None:
        super().__init__()
        self.reduction = _checks.check_choice("reduction", reduction, reductions)
        self.backend = _checks.check_choice("backend", backend, _checks.BACKENDS)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._OPTIONS}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())


class CamelsLoss(_LossModule):
    """:func:`camels_loss` as a module, which holds its options. It has no parameters or state.

    Example:
        >>> criterion = CamelsLoss(lambda_man=2.0, lambda_orth=0.5, backend="reference")
        >>> criterion(torch.ones(1, 3), torch.eye(2, 3), torch.eye(2, 3))
        tensor(0.3333)
    """

    _OPTIONS = "lambda_man", "lambda_orth", "lambda_anchor", "reduction", "return_terms", "backend"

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
        super().__init__(reduction, _REDUCTIONS, backend)
        self.lambda_man = _checks.check_weight("lambda_man", lambda_man)
        self.lambda_orth = _checks.check_weight("lambda_orth", lambda_orth)
        self.lambda_anchor = _checks.check_weight("lambda_anchor", lambda_anchor)
        self.return_terms = return_terms

    def forward(
        self, z_current: Tensor, z_replay: Tensor, z_ref: Tensor, task_ids: Tensor | None = None
    ) -> Any:
        return camels_loss(z_current, z_replay, z_ref, task_ids, **self._options())


class ManifoldLoss(_LossModule):
    """:func:`manifold_loss` as a module, which holds its options. It has no parameters or state.

    Example:
        >>> ManifoldLoss(backend="reference")(torch.ones(1, 2, 2), torch.eye(2)[None])
        tensor(0.5000)
    """

    def __init__(
        self, *, reduction: _ManifoldReduction = "batch", backend: _Backend = "auto"
    ) -> None:
        super().__init__(reduction, _MANIFOLD_REDUCTIONS, backend)

    def forward(
        self,
        z: Tensor,
        z_ref: Tensor,
        task_ids: Tensor | None = None,
        *,
        mask: Tensor | None = None,
    ) -> Tensor:
        return manifold_loss(z, z_ref, task_ids, mask=mask, **self._options())


class AnchorLoss(_LossModule):
    """:func:`anchor_loss` as a module. It keeps copies of ``center`` and ``scale`` as buffers.

    Example:
        >>> criterion = AnchorLoss(center=torch.ones(2), backend="reference")
        >>> criterion(torch.tensor([[2.0, 1.0]]), torch.tensor([[0.0, 1.0]]))
        tensor(4.)
    """

    center: Tensor | None
    scale: Tensor | None

    def __init__(
        self,
        *,
        center: Tensor | None = None,
        scale: Tensor | None = None,
        reduction: _AnchorReduction = "mean",
        backend: _Backend = "auto",
    ) -> None:
        super().__init__(reduction, _ANCHOR_REDUCTIONS, backend)
        for name, values in ("center", center), ("scale", scale):
            if values is not None:
                _checks.check_floats(name, values, "(D,)", (1,))
            self.register_buffer(name, None if values is None else values.detach().clone())

    def forward(self, z: Tensor, z_ref: Tensor, *, mask: Tensor | None = None) -> Tensor:
        return anchor_loss(
            z, z_ref, mask=mask, center=self.center, scale=self.scale, **self._options()
        )


def _check_truncation(rank: int | None, energy: float | None) -> None:
    if rank is not None and energy is not None:
        raise ValueError(f"give rank or energy, not both; got rank={rank} and energy={energy}")
    if rank is not None and _checks.check_integer("rank", rank) < 0:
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
    _checks.check_floats("z_ref", z_ref)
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
    _checks.check_floats("z", z)
    _checks.check_floats("basis", basis, "(D, k)")
    _checks.check_device("basis", basis, "z", z)
    if basis.shape[0] != z.shape[1]:
        raise ValueError(
            f"basis must have the shape ({z.shape[1]}, k), one row for each column of z, "
            f"got {tuple(basis.shape)}"
        )
    if not _checks.use_native(backend, z):
        return reference.projection_term(z, basis, reference.compute_dtype(z))
    loss: Tensor = paths.projection_term(z, basis)
    return loss
