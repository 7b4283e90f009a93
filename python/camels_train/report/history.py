"""A run's history as lines of text, for the terminal and the page."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from camels_train.learner import history, summary
from camels_train.messages import counted, listed
from camels_train.metrics import ERROR
from camels_train.store.manifest import Manifest

Entry = dict[str, Any]

_INTERNAL = (
    "id",
    "step",
    "first_step",
    "usual",
    "digests",
    "features",
    "removes_from",
    "emptied_steps",
    "origins",
)
_MOST_NAMES = 3


def entries(manifest: Manifest) -> list[Entry]:
    """Each stage's record, with what it did in words."""
    records = manifest["stages"]
    standing = [record["stage"] for record in records if history.stands(record)]
    undoable = standing[len(standing) - len(manifest["undo"]) :]
    return [
        {key: value for key, value in record.items() if key not in _INTERNAL}
        | {"can_be_undone": record["stage"] in undoable, "summary": list(summary.sentences(record))}
        for record in records
    ]


def time(entry: Mapping[str, Any]) -> str:
    """In UTC. An earlier release stored none."""
    return f"{datetime.fromisoformat(entry['time']):%Y-%m-%d %H:%M}" if entry["time"] else ""


def model(entry: Mapping[str, Any]) -> str:
    return str(entry["removed"] or "kept")


def headline(entry: Mapping[str, Any]) -> str:
    """What the stage did, on one line."""
    if entry["change"] != "learn":
        first: str = entry["summary"][0]
        return first.removeprefix(f"Stage {entry['stage']} ").removesuffix(".")
    done = [f"learned {counted(entry['rows'], 'row')}"] if entry["rows"] else []
    if corrected := entry["corrected_rows"]:
        done.append(f"corrected {counted(corrected, 'label')}")
    line = f"{' and '.join(done)} from {entry['data']}"
    names = entry["new_classes"] if entry["measure"] != ERROR.name else []
    if len(names) > _MOST_NAMES:
        return f"{line}, with {len(names):,} new classes"
    return f"{line}, new: {listed(names)}" if names else line


def on_undo(found: list[Entry]) -> str:
    if stages := [str(entry["stage"]) for entry in reversed(found) if entry["can_be_undone"]]:
        return f"`camels undo` can take back stage {', then '.join(stages)}."
    return f"Nothing can be undone: {summary.why_no_undo(found)}"
