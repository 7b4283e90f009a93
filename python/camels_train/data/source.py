"""What every reader of users' data gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from camels_train.data import scratch
from camels_train.data.inputs import Array, InputFormat
from camels_train.data.labels import Labels
from camels_train.data.samples import Samples


@dataclass(frozen=True)
class ForFit:
    """What `camels fit` asks of a reader for its first stage."""

    text_column: str = ""  # that is the whole input
    text_columns: str = ""  # to read as text, beside any that look like it
    has_one_input: bool = False  # whether a column of text or images leaves out all the others
    # Gives the format that its encoder takes images in. That loads the encoder.
    images: Callable[[], InputFormat | None] = lambda: None
    may_be_a_number: bool = False  # whether a label with a fraction makes the target a number
    has_tasks: bool = True  # whether a column named task is left out


@dataclass(frozen=True)
class ForLearning:
    """What `camels fit` asks of a reader for each of its stages."""

    id_column: str = ""  # or by default, one that looks like it
    weight_column: str = ""  # or the name of an array in an .npz


@dataclass(frozen=True)
class Prior:
    """What is settled before the data is read, by an earlier stage or by a run that resumes."""

    inputs: InputFormat | None = None
    classes: Sequence[str] = ()
    is_resumed: bool = False
    for_fit: ForFit | None = None
    for_learning: ForLearning | None = None
    for_scoring: bool = False  # so that a folder's test split is all that is needed

    @property
    def streams(self) -> bool:
        """Whether large data may stay out of memory. `camels train` needs it there."""
        return self.for_learning is not None or self.for_scoring

    @property
    def are_classes(self) -> bool:
        """Whether the user has said what the labels are."""
        return bool(self.for_fit and not self.for_fit.may_be_a_number)


class Times(NamedTuple):
    values: Array
    written: Callable[[float], str]


class Ids(NamedTuple):
    column: str
    values: list[str]  # "" where a row has none


@dataclass(frozen=True)
class Part:
    """The training or the test data. Its inputs wait for a format, which needs the split."""

    name: str
    reader: Callable[[InputFormat], Callable[[Tensor], Tensor]]  # gives the inputs of some rows
    y: Labels | Array  # classes, or amounts
    tasks: Labels | None = None
    times: Times | None = None
    is_lazy: bool = False  # whether inputs are read each time that they are needed
    texts: Sequence[str] | None = None  # if these are the inputs. The reader then gives their rows.
    place: Callable[[int], str] = "y[{}]".format  # says where a row's label is written
    ids: Ids | None = None
    # Gives a table's rows as numbers that do not depend on a format.
    contents: Callable[[], scratch.AnyArray] | None = None
    weights: Array | None = None
    media: Sequence[tuple[Any, ...]] | None = None  # each row's texts and images, if joined

    @property
    def for_encoder(self) -> Sequence[Any] | None:
        """What no tensor holds, and the encoder reads by itself."""
        return self.texts or self.media

    @property
    def count(self) -> int:
        return len(self.y.codes if isinstance(self.y, Labels) else self.y)

    def samples(self, inputs: InputFormat, y: Tensor) -> Samples:
        return Samples.of(self.reader(inputs), y, self.is_lazy or inputs.is_lazy)

    def subset(self, rows: Tensor) -> "Part":
        """Those rows, without their tasks. Its classes are only those that they have."""

        def reader(inputs: InputFormat) -> Callable[[Tensor], Tensor]:
            read = self.reader(inputs)
            return lambda some: read(rows[some])

        numbers, y, contents = rows.numpy(), self.y, self.contents
        ids, times = self.ids, self.times
        return Part(
            self.name,
            reader,
            y.subset(numbers) if isinstance(y, Labels) else y[numbers],
            times=times and times._replace(values=times.values[numbers]),
            ids=ids and ids._replace(values=[ids.values[row] for row in numbers]),
            weights=None if self.weights is None else self.weights[numbers],
            is_lazy=self.is_lazy,
            texts=self.texts and scratch.chosen(self.texts, numbers),
            media=self.media and scratch.chosen(self.media, numbers),
            place=lambda row: self.place(int(numbers[row])),
            contents=(lambda: scratch.taken(contents(), numbers)) if contents else None,
        )


@dataclass(frozen=True)
class Source:
    # Takes the rows that are trained on, and also gives notes.
    fit: Callable[[Tensor], tuple[InputFormat, list[str]]]
    train: Part
    test: Part | None = None
    notes: list[str] = field(default_factory=list)
    settings_read: tuple[str, ...] = ()
    label: str = "y"
    left_out: list[str] = field(default_factory=list)  # the notes on columns that are no inputs


@dataclass(frozen=True)
class Query:
    """Inputs to predict for, with a name for each, and their labels if the file has them."""

    samples: Samples
    names: Sequence[str]
    labels: list[Any] | Array | None = None  # of tags, a list or None for each
    settings_read: tuple[str, ...] = ()
    texts: Sequence[str] | None = None  # as in `Part`
    contents: Callable[[], scratch.AnyArray] | None = None  # likewise
    ids: Callable[[str], Ids | None] | None = None  # gives those in a column, if it has that
    media: Sequence[tuple[Any, ...]] | None = None  # as in `Part`

    @property
    def for_encoder(self) -> Sequence[Any] | None:
        return self.texts or self.media
