"""What the learner needs to know about a kind of input."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from camels_train import progress, sharing
from camels_train.config.settings import DataSettings
from camels_train.data import InMemory, InputFormat, Samples, scratch
from camels_train.data.source import Source
from camels_train.errors import UserError
from camels_train.learner.coder import Coder
from camels_train.learner.inputs.hooks import Picklable
from camels_train.predictor import ExportEntry

ROWS_AT_ONCE = 2048


class Choice(NamedTuple):
    """The encoder that the user asked for."""

    encoder: Any  # a name, a folder, a module or a function. "" is the default.
    image_size: int = 0  # 0 is the encoder's own
    texts: Sequence[str] = ()  # of the first data, which a default encoder must be able to read
    text_encoder: str = ""  # where there are images too
    joins_layers: bool = False  # whether the head is to get earlier layers too


class Input(nn.Module):
    """A kind of input with its encoder. As a module, it maps held rows to embeddings."""

    kind: ClassVar[str]  # in a run's manifest
    are_embeddings: ClassVar[bool] = True  # so that only their direction counts
    is_own: ClassVar[bool] = False  # whether the encoder is code that the user handed in
    padding: ClassVar[int | None] = None  # what fills held rows up to one length

    name = ""  # of the encoder
    layers: Sequence[int] = ()  # the earlier ones that it gives before its own embedding
    own_width = 0  # of that embedding, if there are any
    settings_read: tuple[str, ...] = ()
    device = torch.device("cpu")

    @classmethod
    def before_reading(cls, data: Any, choice: Choice) -> "Input | None":
        """An instance, if the data is of this kind and the reader needs the encoder's help."""
        return None

    @classmethod
    def after_reading(cls, inputs: InputFormat, choice: Choice) -> "Input | None":
        """An instance, if the data that was read is of this kind."""
        return None

    @classmethod
    def load(
        cls, folder: Path, state: Mapping[str, Any], inputs: InputFormat, choice: Choice
    ) -> "Input":
        """From what `save` wrote and `state` gave."""
        return cls()

    def save(self, folder: Path) -> None:
        """Writes the encoder, once for all stages. The folder does not exist yet."""

    def state(self) -> dict[str, Any]:
        """Plain values that `load` needs."""
        return {}

    def names(self) -> dict[str, str]:
        """The settings that name its encoders."""
        return {"backbone": self.name}

    def coder(self, inputs: InputFormat, reading: DataSettings) -> Coder:
        return Coder(self.own_width)

    def describe(self) -> str:
        return f"Encoder: {self.name}"

    def difference_from(self, other: "Input") -> str | None:
        """How it embeds otherwise than another of its kind, if it does."""
        if list(self.layers) != list(other.layers):
            return "their heads take other layers of the encoder. Fit both with the same --layers"
        own, theirs = self.state_dict().values(), other.state_dict().values()
        if len(own) != len(theirs) or not all(map(torch.equal, own, theirs)):
            return f"their encoders have other weights ({self.name} and {other.name})"
        if self.state() != other.state():
            names = " and ".join(dict.fromkeys([self.name, other.name]))
            return f"their encoders ({names}) prepare inputs in other ways, as by --image-size"
        return None

    def readable(self, x: Any) -> Any:
        """Inputs from Python, in a form that the readers take."""
        return x

    def labelled(self, given: InMemory) -> InMemory:
        """Likewise for inputs with their labels."""
        return given

    def stand_ins(self, x: Any) -> list[str] | None:
        """Texts by which to know those inputs again, if what `readable` gives will not do."""
        return None

    def image_format(self) -> InputFormat | None:
        """How the readers are to hold images."""
        return None

    def check_stage(self, source: Source) -> None:
        """Refuses data that the encoder cannot read, before any of it is learned."""

    def check_query(self, cells: Sequence[Any] | None) -> None:
        """Warns of inputs that the encoder cannot read, before they are answered."""

    def hold(self, samples: Samples, cells: Sequence[Any] | None) -> Samples:
        """What was read, as the rows that `forward` takes. ``cells`` are `Part.for_encoder`."""
        return samples

    @property
    def batch_size(self) -> int:
        return ROWS_AT_ONCE

    def batches(self, samples: Samples) -> Sequence[Tensor]:
        """The row numbers of each batch."""
        return list(torch.arange(len(samples)).split(self.batch_size))

    def place(self, device: torch.device) -> None:
        self.device = device
        self.to(device)

    def export_entry(self, inputs: InputFormat) -> ExportEntry | None:
        """None if ``inputs`` says all that a server needs."""
        return None

    def last_stage(self) -> list[str]:
        """The names of the weights that adapting trains."""
        raise UserError(
            f"--adapt is for images and text, and for your own module. This data holds {self.kind}."
        )

    def split(self, trained: Sequence[str]) -> tuple[nn.Module, nn.Module]:
        """A trunk with none of the trained weights, which need run only once, and the rest."""
        return nn.Identity(), self


class Pretrained(Input, Picklable):
    """An encoder from timm, transformers or sentence-transformers."""

    model: Any

    @property
    def batch_factor(self) -> int:
        return 1 if self.device.type == "cpu" else 8

    def state(self) -> dict[str, Any]:
        return {"layers": list(self.layers), "own_width": self.own_width} if self.layers else {}

    def take_layers(self, state: Mapping[str, Any]) -> None:
        """From what `state` gave."""
        self.layers, self.own_width = state.get("layers", ()), state.get("own_width", 0)

    def example(self) -> Tensor:
        """One held row."""
        raise NotImplementedError

    def block_outputs(self, x: Tensor) -> Sequence[Tensor]:
        """What each block or stage gives, as the encoder's library reports it."""
        raise NotImplementedError

    @torch.enable_grad()
    def last_stage(self) -> list[str]:
        """The weights that act after three quarters of the blocks. Autograd says which they are."""
        twin, x = copy.deepcopy(self).requires_grad_(), self.example().to(self.device)
        names, weights = zip(*twin.named_parameters(), strict=True)

        def weights_behind(output: Tensor) -> set[str]:
            gradients = torch.autograd.grad(output.sum(), weights, allow_unused=True)
            return {name for name, each in zip(names, gradients, strict=True) if each is not None}

        blocks, trained = twin.block_outputs(x), set[str]()
        if len(blocks) > 1:
            last_frozen = blocks[-1 - math.ceil((len(blocks) - 1) / 4)]
            trained = weights_behind(twin(x)) - weights_behind(last_frozen)
        # Layers that share their weights leave at most a final norm.
        if not any(twin.get_parameter(name).ndim > 1 for name in trained):
            raise self.cannot_adapt()
        return [name for name in names if name in trained]

    def cannot_adapt(self) -> UserError:
        return UserError(
            f"{self.name} has no last stage that can learn by itself. Leave out --adapt, or choose "
            "another --backbone."
        )

    def cannot_serve(self, reason: str) -> UserError:
        return UserError(f"{self.name} cannot be used: {reason}. Choose another --backbone.")


@torch.no_grad()
def in_batches(
    function: Callable[[Tensor], Tensor],
    x: Samples | Tensor,
    batches: Iterable[Tensor],
    step: str = "",
) -> Tensor:
    """``function`` of all rows, on the CPU. ``step`` is shown as progress."""
    result, done = None, 0
    for rows in batches:
        part = function(x[rows]).cpu()
        if result is None:
            result = part.new_empty(len(x), *part.shape[1:])
        result[rows] = part
        done += len(rows)
        if step:
            progress.report(step, done, len(x))
    assert result is not None
    return result


@torch.no_grad()
def encoded(
    function: Callable[[Tensor], Tensor],
    samples: Samples,
    batches: Sequence[Tensor],
    most_in_memory: int | None = None,
) -> Samples:
    """As `in_batches`, but shared out among any ranks, and kept in a file if it is large."""
    parts = sharing.each(lambda rows: function(samples[rows]).cpu().numpy(), batches, at_once=8)
    result, done = None, 0
    for rows, part in zip(batches, parts, strict=True):
        if result is None:
            result = scratch.empty((len(samples), *part.shape[1:]), part.dtype, most_in_memory)
        result[rows.numpy()] = part
        progress.report("embedding", done := done + len(rows), len(samples))
    assert result is not None
    return Samples.holding(result, samples.y)


def are_alike(first: Tensor, second: Tensor) -> bool:
    """Whether two batches of embeddings differ by no more than rounding."""
    if first.shape != second.shape:
        return False
    return bool(((first - second).norm(dim=1) <= 1e-4 * first.norm(dim=1)).all())
