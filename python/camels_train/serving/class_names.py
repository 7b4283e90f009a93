"""The names that a run's classes have had, so that any stage and any file can be compared."""

from collections.abc import Sequence

from camels_train.data import labels
from camels_train.learner import history
from camels_train.learner.history import Record


class ClassNames:
    """Gives each class the last name that it had. Two that were joined have one.

    Attributes:
        old: For each name that a renaming has put out of use, that of today.
        learned_in: By today's name, the first stage that brought each class.
    """

    def __init__(self, records: Sequence[Record]) -> None:
        self._renamings = [each for each in records if each["change"] == "rename"]
        self.learned_in: dict[str, int] = {}
        for record in records:
            for name in self.of_stage(record["new_classes"], record["stage"]):
                self.learned_in.setdefault(name, record["stage"])
        self.old = history.former_names(records, self.learned_in)

    def of_stage(self, names: Sequence[str], stage: int) -> list[str]:
        """Today's names for those which that stage has."""
        later = [each for each in self._renamings if each["stage"] > stage]
        return [history.name_today(name, later) for name in names]

    def of_data(self, names: Sequence[str]) -> list[str]:
        """Today's names for a file's labels. A name that is in use again means today's class."""
        if not self.old:
            return list(names)
        known = labels.as_known(names, [*self.learned_in, *self.old])
        return [self.old.get(name, name) for name in known]
