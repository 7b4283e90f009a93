"""The states of a sample's tokens: how they are stored, and lined up with those of today."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypedDict

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from camels_ext.transfer import to_device

# A dimension that hardly varies would drown the others, so no spread counts as less than this
# share of the median.
_LEAST_SPREAD = 0.1
_MOST_CUT = 8


class Embedded(NamedTuple):
    """What an encoder made of a batch.

    Attributes:
        rows: One embedding for each sample, of shape (n, D).
        tokens: Of shape (n, length, width), if the encoder has tokens.
        mask: Of shape (n, length). It is True where a token is not padding.
        rows_are: Whether ``rows`` is a mere mean, or something that the model itself gives.
    """

    rows: Tensor
    tokens: Tensor | None = None
    mask: Tensor | None = None
    rows_are: Literal["means", "class tokens", "sentences"] = "means"

    def last(self, count: int) -> "Embedded":
        """That of the batch's last samples."""
        tokens = None if self.tokens is None else self.tokens[-count:]
        mask = None if self.mask is None else self.mask[-count:]
        return Embedded(self.rows[-count:], tokens, mask, self.rows_are)


def mean_of(tokens: Tensor, mask: Tensor | None) -> Tensor:
    """Each sample's mean token."""
    if mask is None:
        return tokens.mean(dim=1)
    is_token = mask[:, :, None]
    dtype = torch.promote_types(tokens.dtype, torch.float32)  # a sum may overflow float16
    sums = torch.where(is_token, tokens, 0).sum(dim=1, dtype=dtype)
    return (sums / is_token.sum(dim=1).clamp(min=1)).to(tokens.dtype)


def fit_mask(mask: Tensor | None, tokens: Tensor) -> Tensor | None:
    """Makes the mask of the inputs one of ``tokens``.

    A model may put tokens of its own in front, and a user may cut a few off either end.
    """
    if mask is None:
        return None
    length, given = tokens.shape[1], mask.shape[1]
    if length >= given:
        return torch.cat([mask.new_ones(len(mask), length - given), mask], dim=1)
    if given - length > _MOST_CUT:
        raise ValueError(
            f"embedding= gave {length} tokens for inputs of length {given}, so their padding is "
            "unknown. Return all the tokens, or one embedding for each sample, as z.flatten(1) is."
        )
    return mask[:, :length] & mask[:, given - length :]  # whichever end was cut


def padding_last(mask: Tensor) -> Tensor:
    """For each sample, the places of its tokens in their order, and then those of its padding."""
    return mask.logical_not().to(torch.uint8).argsort(dim=1, stable=True)


def take(values: Tensor, places: Tensor) -> Tensor:
    """Each sample's ``places``, from values of shape (n, length, ...)."""
    return values[torch.arange(len(places), device=places.device)[:, None], places]


class Stored(TypedDict):
    """A sample's tokens, with no padding. They are ``mean + unit * offsets``.

    In a language model, a few dimensions are large and nearly constant. Plain float16 would round
    their changes away.
    """

    mean: Tensor  # float32, of shape (width,)
    unit: Tensor  # float32, a scalar
    offsets: Tensor  # float16, of shape (count, width), from -1 to 1


def store(tokens: Tensor, mask: Tensor | None) -> list[Stored]:
    """Packs each sample's tokens, on the CPU."""
    tokens = tokens.float().cpu()
    mask = None if mask is None else mask.cpu()
    stored = []
    for row, mean in enumerate(mean_of(tokens, mask)):
        offsets = (tokens[row] if mask is None else tokens[row][mask[row]]) - mean
        largest = offsets.abs().max() if len(offsets) > 0 else torch.zeros(())
        unit = largest.clamp(min=torch.finfo().tiny)
        stored.append(Stored(mean=mean.clone(), unit=unit, offsets=(offsets / unit).half()))
    return stored


def restore(sample: Stored, device: torch.device | str) -> Tensor:
    """A sample's tokens in float32, of shape (count, width)."""
    mean, unit = to_device(sample["mean"], device), to_device(sample["unit"], device)
    return mean + unit * to_device(sample["offsets"], device).float()


class Pairs(NamedTuple):
    """Tokens of today and their references, place by place."""

    z: Tensor
    z_ref: Tensor
    mask: Tensor


def pair(now: Embedded, stored: Sequence[Stored]) -> Pairs:
    """Lines today's tokens up with the stored ones, wherever the batch has its padding."""
    tokens, mask = now.tokens, now.mask
    assert tokens is not None
    z_ref = pad_sequence([restore(sample, tokens.device) for sample in stored], batch_first=True)
    length, width = z_ref.shape[1:]
    if tokens.shape[1] < length or tokens.shape[2] != width:
        raise ValueError(
            f"a sample was stored with {length} tokens of width {width}, and now the encoder "
            f"gives {tokens.shape[1]} of width {tokens.shape[2]}"
        )
    z = tokens[:, :length] if mask is None else take(tokens, padding_last(mask)[:, :length])
    counts = torch.tensor([len(sample["offsets"]) for sample in stored])
    return Pairs(z, z_ref, to_device(torch.arange(length) < counts[:, None], tokens.device))


class Standard(NamedTuple):
    """The mean and the spread of each dimension."""

    center: Tensor
    scale: Tensor

    def to(self, device: torch.device) -> "Standard":
        return Standard(to_device(self.center, device), to_device(self.scale, device))

    def apply(self, z: Tensor) -> Tensor:
        return (z - self.center) / self.scale


def standard_of(parts: Sequence[Stored] | Tensor) -> Standard:
    """Over all stored tokens, or over rows. If all are the same, it changes nothing."""
    if isinstance(parts, Tensor):
        chunks = iter(parts.cpu().split(1024))
    else:
        chunks = (restore(sample, "cpu") for sample in parts)
    count, sums, squares = 0, torch.zeros(()), torch.zeros(())
    for chunk in map(Tensor.double, chunks):
        count += len(chunk)
        sums, squares = sums + chunk.sum(dim=0), squares + chunk.square().sum(dim=0)
    center = sums / max(count, 1)
    spread = (squares / max(count, 1) - center.square()).clamp(min=0).sqrt()
    if spread.median() <= 1e-5 * center.abs().median():
        return Standard(torch.zeros(len(center)), torch.ones(len(center)))
    return Standard(center.float(), spread.clamp(min=_LEAST_SPREAD * spread.median()).float())
