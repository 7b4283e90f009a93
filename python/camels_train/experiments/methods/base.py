"""What the training loop asks of a method."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from camels_train.config import options
from camels_train.data import Samples
from camels_train.errors import UserError
from camels_train.experiments.methods import _saving
from camels_train.experiments.models.classifier import Classifier

# "loss" is trained on. The other entries are its parts, for the log.
Losses = dict[str, Tensor]


class Batch(NamedTuple):
    """One step's new samples, on the model's device."""

    x: Tensor  # as stored: a method augments it where it trains on it
    y: Tensor
    task: Any  # an int, or one for each sample in a method that `restarts`


class Method:
    """Plain training on the current batch. A method overrides the steps that it changes.

    For each batch the loop calls `losses`, backward, `adjust_gradients`, the optimiser's step and
    `end_step`. After each task it calls `end_task`.

    Attributes:
        Options: Subclass it to declare options, as annotated attributes with defaults.
        defaults: Other defaults for the flags whose usual ones do not suit the method.
        ignores: Flags that `Options` inherits, and that the method has no use for.
        recipe: The entry of `camels_ext.recipes` that gives the other defaults.
        saved: The attributes that a checkpoint keeps, so that a run resumes exactly: tensors, plain
            values, copies of `model`, lists and dicts of those, and modules that `setup` has made.
        restarts: Whether each task starts from the initial weights, on all tasks so far.
        model: The classifier that is being trained.
        options: The values of `Options`.
    """

    class Options(options.Options):
        pass

    defaults: ClassVar[Mapping[str, Any]] = {}
    ignores: ClassVar[tuple[str, ...]] = ()
    recipe: ClassVar[str] = "camels"
    saved: ClassVar[tuple[str, ...]] = ()
    restarts: ClassVar[bool] = False
    _predicts_with: ClassVar[str] = "model"  # the attribute that is scored and served

    def __init__(
        self,
        model: Classifier,
        options: Any,
        seed: int,
        augmentation: Callable[[Tensor], Tensor] | None,
    ) -> None:
        """The trainer calls this. Make your own state in `setup`."""
        self.model = model
        self.options = options
        self._augmentation = augmentation
        self._modules_of_setup: set[str] = set()

    @classmethod
    def _convert_layers(cls, module: nn.Module, options: Any) -> nn.Module:
        """Gives a new encoder or head the kind of layers that the method trains."""
        return module

    def setup(self) -> None:
        """Called once, before training or loading a checkpoint."""

    def augment(self, x: Tensor) -> Tensor:
        """Applies the run's augmentation, if it has any."""
        return x if self._augmentation is None else self._augmentation(x)

    def task_loss(self, x: Tensor, y: Tensor, task: Tensor | int) -> Tensor:
        """The cross-entropy of augmented inputs, or with a numeric target their error."""
        return self.model.loss(self.model(self.augment(x), task), y)

    def losses(self, batch: Batch) -> Losses:
        """Scalars by name. ``"loss"`` is trained on, and all are logged."""
        current = self.task_loss(*batch)
        return {"loss": current, "current": current}

    def adjust_gradients(self, batch: Batch) -> None:
        """Called between backward and the optimiser's step."""

    def end_step(self, batch: Batch) -> None:
        """Called after the optimiser's step."""

    def diagnose(self, batch: Batch) -> dict[str, float]:
        """Measurements for the results, taken at a task's end, before `end_task`."""
        return {}

    def end_task(self, samples: Samples, task: int) -> None:
        """Called once the task has been learned, with its training data."""

    def add_outputs(self, count: int) -> None:
        """Called when a further stage has loaded the state of a head with ``count`` fewer."""

    def state_dict(self) -> dict[str, Any]:
        state = {}
        for name in self.saved:
            value = getattr(self, name)
            if name in self._modules_of_setup:
                state[name] = _saving.packed_module(value)
            elif _saving.is_foreign_module(value):
                raise UserError(
                    f"{type(self).__name__}.{name} could not be loaded again: a saved module must "
                    "be a copy of self.model, or be made in setup."
                )
            else:
                state[name] = _saving.packed(value)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.saved:
            if name in self._modules_of_setup:
                _saving.load_module(getattr(self, name), state[name])
            else:
                setattr(self, name, _saving.unpacked(state[name], self.model))


def set_up(method: Method) -> None:
    method.setup()
    if isinstance(method.saved, str) or not all(hasattr(method, name) for name in method.saved):
        raise UserError(
            f"{type(method).__name__}.saved must be a tuple that names attributes which setup "
            f"makes, and is {method.saved!r}."
        )
    method._modules_of_setup = {
        name for name in method.saved if _saving.is_foreign_module(getattr(method, name))
    }
