"""Retiring and renaming a class, and taking a change back."""

import difflib
from collections.abc import Sequence
from dataclasses import replace

from camels_train import isolation
from camels_train.data import labels
from camels_train.data.targets import NO_CLASS, Named, Tags
from camels_train.errors import UserError
from camels_train.learner import history
from camels_train.learner.history import Record
from camels_train.learner.learner import Learner

_ABOUT_THE_UNDONE = ("change", "rows", "corrected_rows", "data")


def _place(learner: Learner, name: str) -> int:
    if not isinstance(learner.target, Named):
        raise UserError("This model predicts a number, and has no classes.")
    found = _as_known(name, [*learner.classes, *learner.seen.retired])
    if found in learner.seen.retired:
        raise UserError(f"The class {found!r} is retired already.")
    if today := history.former_names(learner.history, learner.classes).get(found):
        raise UserError(f"The class {found!r} has been renamed to {today!r}, or joined to it.")
    if found not in learner.classes:
        close = difflib.get_close_matches(found, learner.classes, 1)
        guess = f" Did you mean {close[0]!r}?" if close else ""
        raise UserError(f"The model has no class {found!r}.{guess}")
    return learner.classes.index(found)


def _as_known(name: str, known: Sequence[str]) -> str:
    return name if name in known else labels.as_known([labels.tidy(name)], known)[0]


def _places_without(place: int, count: int) -> list[int]:
    return [*range(place), NO_CLASS, *range(place, count - 1)]


@isolation.isolated()
def retire(learner: Learner, name: str) -> Record:
    place, names = _place(learner, name), list(learner.classes)
    if len(names) == 1:
        raise UserError(f"{names[0]!r} is the only class, and the model would have no answer left.")
    rows, places = learner.network.head.class_sizes[place], _places_without(place, len(names))
    name = names.pop(place)
    learner.map_classes(places, names)
    learner.seen = replace(learner.seen, retired=[*learner.seen.retired, name])
    return learner.record("retire", name=name, rows=rows)


@isolation.isolated()
def rename(learner: Learner, old: str, new: str) -> Record:
    """A retired name comes back into use."""
    place, names = _place(learner, old), list(learner.classes)
    old, rows = names[place], learner.network.head.class_sizes[place]
    others = [name for name in (*names, *learner.seen.retired) if name != old]
    if not (new := _as_known(new, others)):
        raise UserError("A class needs a name, and the new one is empty.")
    if new == old:
        raise UserError(f"The class has the name {old!r} already.")
    if new in names and isinstance(learner.target, Tags):
        raise UserError(
            f"The tags {old!r} and {new!r} cannot be joined, as the sums do not show which rows "
            f"have both. Learn the rows of {old!r} again, with {new!r} in its place."
        )
    if is_joined := new in names:
        places = _places_without(place, len(names))
        places[place] = places[names.index(new)]
        learner.map_classes(places, [name for name in names if name != old])
    else:
        learner.target = replace(learner.target, names=[new if n == old else n for n in names])
    learner.seen = replace(learner.seen, retired=[n for n in learner.seen.retired if n != new])
    return learner.record("rename", name=old, new_name=new, rows=rows, is_joined=is_joined)


def record_undo(learner: Learner, records: list[Record]) -> Record:
    """For a learner that is back in an earlier state. ``records`` are all that there have been."""
    first = learner.steps + 1
    undone = [each for each in records if each["step"] >= first and history.stands(each)]
    learner.history, learner.steps = records, records[-1]["step"]
    what = [{key: each.get(key) for key in _ABOUT_THE_UNDONE} for each in undone]
    return learner.record("undo", undone=what, removes_from=first)
