"""A record for each change of a learner. A stored run has one for each stage."""

import itertools
import uuid
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, Literal

Record = dict[str, Any]
Change = Literal["learn", "forget", "retire", "rename", "merge", "undo"]

_ERASED_DATA = "(name erased)"  # one person's file may be named after them
_NAMES = ("name", "new_name")  # the entries that hold a class's name, beside "new_classes"


def new_record(change: Change, records: Sequence[Record], step: int, **entries: Any) -> Record:
    """With ``removes_from``, the models of that step and of later ones are not to be kept.

    ``emptied_steps`` have no row left, and lose the names of their files.
    """
    time = datetime.now(UTC).isoformat(timespec="seconds")
    record = {"stage": len(records) + 1, "change": change, "step": step, "id": uuid.uuid4().hex}
    usual = {"time": time, "rows": 0, "new_classes": [], "digests": [], "removed": None}
    return record | usual | entries


def followed_by(records: Iterable[Record], record: Record) -> list[Record]:
    """The records, as that change leaves them, and then its own."""
    found, emptied = [], set(record.get("emptied_steps", ()))
    for each in records:
        is_removed = each["step"] >= record.get("removes_from", record["step"])
        if is_removed and each["removed"] != "undone":
            each = each | {"removed": _why_removed(each, record), "digests": []}
            if each["removed"] == "undone":
                each = _with_only(each, ())
        if each["step"] in emptied:
            each = _anonymised(each)
        found.append(each)
    return [*found, record]


def _why_removed(removed: Record, by: Record) -> str:
    if by["change"] == "forget":
        return "erased"
    is_partly_left = removed.get("first_step", removed["step"]) < by["removes_from"]
    return "outdated" if removed["change"] == "undo" or is_partly_left else "undone"


def steps_to_anonymise(records: Iterable[Record], steps_with_rows: Iterable[int]) -> list[int]:
    """Those that name a file, and have no rows. Stages of format 1 lack a time, and have theirs."""
    named = {each["step"] for each in records if each["time"] and _anonymised(each) != each}
    return sorted(named.difference(steps_with_rows))


def _anonymised(record: Record) -> Record:
    if "undone" in record:
        return record | {"undone": list(map(_anonymised, record["undone"]))}
    return record | {"data": _ERASED_DATA} if record.get("data") else record


def stands(record: Record) -> bool:
    """Whether it is a change that can be undone, and has not been."""
    return bool(record["change"] != "undo" and record["removed"] != "undone")


def latest_score(records: Sequence[Record]) -> float | None:
    """On rows that it had not learned."""
    for each in filter(stands, reversed(records)):
        if found := each.get("ahead") or each.get("held_out"):
            return float(found["score"])
    return None


def class_names(records: Iterable[Record]) -> set[str]:
    names = ([*each["new_classes"], *map(each.get, _NAMES)] for each in records)
    return {name for name in itertools.chain(*names) if name is not None}


def with_only(records: Iterable[Record], names: Collection[str]) -> list[Record]:
    """Without the names of any other classes."""
    return [_with_only(each, names) for each in records]


def _with_only(record: Record, names: Collection[str]) -> Record:
    hidden = {key: None for key in _NAMES if key in record and record[key] not in names}
    return record | hidden | {"new_classes": [n for n in record["new_classes"] if n in names]}


def name_today(name: str, later: Iterable[Record]) -> str:
    """What became of a class's name in those changes."""
    for each in later:
        if each["change"] == "rename" and each["name"] == name and each["new_name"]:
            name = each["new_name"]
    return name


def former_names(records: Sequence[Record], today: Collection[str]) -> dict[str, str]:
    """What has become of each name that a renaming has put out of use."""
    renamings = [each for each in records if each["change"] == "rename" and each["name"]]
    found = {
        each["name"]: name_today(each["name"], renamings[n:]) for n, each in enumerate(renamings)
    }
    return {old: new for old, new in found.items() if old not in today and new in today}


def for_storing(records: Sequence[Record]) -> list[Record]:
    """Only the last one's model is stored, and a series of steps that learn becomes one stage."""
    stages: list[Record] = []
    for (change, _), group in itertools.groupby(records, lambda r: (r["change"], r["removed"])):
        steps = list(group)
        stages += [_joined(steps)] if change == "learn" and steps[1:] else steps
    return [each | {"removed": each["removed"] or "unsaved"} for each in stages[:-1]] + stages[-1:]


def _joined(steps: list[Record]) -> Record:
    """The scores of one step would not describe the whole."""
    joined = steps[-1] | dict.fromkeys(["ahead", "held_out", "test", "earlier"])
    joined["first_step"] = steps[0]["step"]
    for key in ("rows", "known_rows", "corrected_rows", "seconds"):
        joined[key] = sum(step[key] for step in steps)
    for key in ("new_classes", "digests"):
        joined[key] = [each for step in steps for each in step[key]]
    return joined | {"encoder_moved": any(step["encoder_moved"] for step in steps)}
