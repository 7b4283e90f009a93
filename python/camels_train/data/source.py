"""What every reader of users' files gives, and how that becomes a data set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from camels_train.data import labels, limits
from camels_train.data.dataset import Dataset
from camels_train.data.inputs import InputFormat
from camels_train.data.labels import Labels
from camels_train.data.samples import Samples
from camels_train.errors import UserError

_TEST_SHARE = 0.2


@dataclass(frozen=True)
class Part:
    x: Tensor
    labels: Labels
    tasks: Labels | None = None
    read: Callable[[Tensor], Tensor] | None = None


@dataclass(frozen=True)
class Source:
    name: str
    inputs: InputFormat
    train: Part
    test: Part | None = None
    notes: list[str] = field(default_factory=list)
    settings_read: tuple[str, ...] = ()


@dataclass(frozen=True)
class Query:
    """Inputs to predict for, with a name for each, and their labels if the file has them."""

    samples: Samples
    names: list[str]
    labels: list[str] | None = None
    settings_read: tuple[str, ...] = ()


def to_dataset(source: Source, known_classes: Sequence[str] = ()) -> Dataset:
    """``known_classes`` keep their numbers, and new ones follow them."""
    known = set(known_classes)
    found = labels.in_order(source.train.labels.names)
    classes = [*known_classes, *(name for name in found if name not in known)]
    tasks = labels.in_natural_order(source.train.tasks.names) if source.train.tasks else []
    limits.check(source.name, len(classes), limits.CLASSES, "classes", "Are the labels ids?")
    limits.check(source.name, len(tasks), limits.TASKS, "tasks")
    if len(classes) < 2:
        raise UserError(f"{source.name} has the one class {classes[0]!r}, and two are needed.")

    def encode(part: Part) -> Samples:
        numbers = labels.encode(part.tasks, tasks, "task") if part.tasks else None
        return Samples(part.x, labels.encode(part.labels, classes, "class"), numbers, part.read)

    notes = list(source.notes)
    if source.test is None:
        try:
            train, test = encode(source.train).hold_out(_TEST_SHARE)
        except UserError as error:
            raise UserError(f"{source.name}: {error}") from None
        notes.append(
            f"{source.name} has no test split, so {len(test):,} samples ({_TEST_SHARE:.0%} of "
            "each class) are held out for testing."
        )
    else:
        train, test = encode(source.train), encode(source.test)
    if tasks != [str(number + 1) for number in range(len(tasks))]:
        notes.append(f"Tasks, in order: {', '.join(tasks[:12])}{', ...' if tasks[12:] else ''}")
    spellings: dict[str, str] = {}
    for name in classes:
        if (other := spellings.setdefault(name.casefold(), name)) != name and len(name) > 1:
            notes.append(f"{other!r} and {name!r} differ only in case, and are two classes.")
    return Dataset(train, test, classes, source.inputs, tasks, notes, source.settings_read)
