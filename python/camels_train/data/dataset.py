"""A data set as the trainer takes it."""

import hashlib
from dataclasses import dataclass, field, replace

from camels_train.data.inputs import InputFormat
from camels_train.data.samples import Samples
from camels_train.data.stage_scales import Sizes


@dataclass(frozen=True)
class Dataset:
    train: Samples
    test: Samples
    class_names: list[str]
    inputs: InputFormat
    task_names: list[str] = field(default_factory=list)  # where the data names its own tasks
    notes: list[str] = field(default_factory=list)  # what the user should know of how it was read
    settings_read: tuple[str, ...] = ()  # those that its reader had a use for
    in_time_order: bool = False
    is_cut: bool = False  # into stages by time, of which there may be fewer than were asked for
    sizes: Sizes | None = None  # for data in time order. A run that resumes has stored its own.

    def with_validation(self, share: float) -> "Dataset":
        if share == 0:
            return self
        train, validation = self.train.hold_out(share)
        return replace(self, train=train, test=validation)

    def fingerprint(self) -> str:
        """Changes with any sample. It reads them all, so it also finds any that cannot be read."""
        digest = hashlib.sha256(repr((self.class_names, self.task_names)).encode())
        for chunk in (part for split in (self.train, self.test) for part in split.chunks()):
            for values in (chunk.x, chunk.y, chunk.tasks):
                if values is not None:
                    digest.update(values.contiguous().numpy().data)
        return digest.hexdigest()
