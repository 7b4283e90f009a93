"""What a stage did, in words, for the terminal and for the report."""

from collections.abc import Iterator, Mapping
from typing import Any

from camels_train.data.messages import counted, listed
from camels_train.metrics import ACCURACY, ERROR

_NAMES = {ACCURACY: "accuracy", ERROR: "mean absolute error"}
_SOURCES = {"test": "test row", "stored": "stored, held-out row"}
CANNOT_KNOW = "To find out, give `camels evaluate` a labelled file of theirs."


def sentences(stage: Mapping[str, Any]) -> Iterator[str]:
    measure = ERROR if stage["measure"] == ERROR.name else ACCURACY
    name, amount = _NAMES[measure], measure.amount
    if not stage["rows"]:
        yield f"It knew all {counted(stage['known_rows'], 'row')} already, so no stage was added."
        return
    yield f"Stage {stage['stage']} learned {counted(stage['rows'], 'row')}."
    if known := stage["known_rows"]:
        yield f"It knew {counted(known, 'further row')} already, and did not count them again."
    if measure is ACCURACY:
        yield f"New classes: {listed(stage['new_classes']) or 'none'}."
    if found := stage["ahead"]:
        rows = counted(found["rows"], "row") + " of known classes" * (measure is ACCURACY)
        yield f"Before it learned them, its {name} on {rows} was {amount(found['score'])}."
    if found := stage["held_out"]:
        rows = counted(found["rows"], "random row")
        yield f"With {rows} of this stage held out, its {name} on them is {amount(found['score'])}."
    if found := stage["test"]:
        yield f"On {counted(found['rows'], 'test row')}, its {name} is {amount(found['score'])}."
    if stage["adapted_share"] is not None:
        yield from _on_adapting(stage)
    what = "Earlier classes" if measure is ACCURACY else "Earlier data"
    if found := stage["earlier"]:
        rows = counted(found["rows"], _SOURCES[found["source"]])
        change = f"went from {amount(found['before'])} to {amount(found['after'])}"
        yield f"{what if measure is ACCURACY else 'By this stage'}: on {rows}, the {name} {change}."
    elif stage["stage"] > 1:
        yield f"{what}: what happened is not known, as there are no rows to score. {CANNOT_KNOW}"


def _on_adapting(stage: Mapping[str, Any]) -> Iterator[str]:
    if not stage["encoder_moved"]:
        yield "The encoder stayed as it was, and only the heads learned."
    if share := stage["adapted_share"]:
        yield f"The adapted encoder has {share:.0%} of the vote, and the frozen one the rest."
    else:
        yield "The frozen encoder answers alone, as held-out rows show no clear gain from adapting."
