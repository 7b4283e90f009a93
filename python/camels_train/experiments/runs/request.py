"""What a caller asks of a run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from camels_train.config.settings import FROM_PYTHON, Settings, shown
from camels_train.data.formats import holds_frames
from camels_train.errors import UserError
from camels_train.experiments.methods.base import Method
from camels_train.experiments.models.backbones import Backbone
from camels_train.experiments.runs.folder import RunFolder
from camels_train.progress import Progress


@dataclass(frozen=True)
class Objects:
    """What was handed in from Python. A run stores its name, and never its code."""

    data: Any = None
    test: Any = None
    model: Backbone | None = None
    method: type[Method] | None = None

    def __post_init__(self) -> None:
        if self.model is not None and not callable(self.model):
            raise UserError(
                "model must be a name, a torch.nn.Module or a function that makes one, got a "
                f"{type(self.model).__name__}."
            )
        is_a_method = isinstance(self.method, type) and issubclass(self.method, Method)
        if self.method is not None and not is_a_method:
            raise UserError(
                f"method must be a name or a subclass of camels_train.Method, got {self.method!r}."
            )

    def names(self) -> Settings:
        kind = "frame" if holds_frames(self.data) else "tensors"
        names = {} if self.data is None else {"data": FROM_PYTHON + kind}
        for key, handed_in in [("model", self.model), ("method", self.method)]:
            if handed_in is not None:
                names[key] = FROM_PYTHON + getattr(handed_in, "__name__", type(handed_in).__name__)
        return names

    def require(self, settings: Settings, *keys: str) -> None:
        for key in keys:
            if str(settings.get(key)).startswith(FROM_PYTHON) and getattr(self, key) is None:
                raise UserError(
                    f"The run's {key} ({shown(settings[key])}) came from Python, and a run stores "
                    f"no code. Use camels_train from Python, and give it again as {key}=."
                )


@dataclass(frozen=True)
class Request:
    settings: Settings  # those that the user gave
    folder: RunFolder | None = None
    resume: bool = False
    overwrite: bool = False
    objects: Objects = field(default_factory=Objects)
    tensorboard: bool = False
    names_unused: bool = True  # whether to warn of given settings that have no effect
    on_progress: Callable[[Progress], None] = lambda _: None
    on_note: Callable[[str], None] = lambda _: None

    def refuse_bare_resume(self, empty: RunFolder) -> None:
        """With nothing in the folder, the request itself must say what to train."""
        if not self.settings and not self.objects.names():
            raise UserError(f"{empty.path} holds nothing to resume. Give the run's flags again.")
