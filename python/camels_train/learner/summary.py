"""What a stage did, in words, for the terminal and for the report."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from camels_train.messages import counted, listed
from camels_train.metrics import ACCURACY, ERROR, F1, MEASURES

Stage = Mapping[str, Any]

_NAMES = {ACCURACY: "accuracy", F1: "micro F1", ERROR: "mean absolute error"}
_SOURCES = {"test": "test row", "stored": "stored, held-out row"}
_ROWS_TO_DOUBT = 20
CANNOT_KNOW = "To find out, give `camels evaluate` a labelled file of theirs."
WHY_REMOVED = {
    "erased": "Its model was removed, as it held rows that have been forgotten.",
    "undone": "It was undone, and its model was removed.",
    "outdated": "Its model was removed, as a later undo went back beyond it.",
    "unsaved": "Its model was not saved, as a further change came first.",
}


def sentences(stage: Stage) -> Iterator[str]:
    yield from _ON_EACH[stage["change"]](stage)
    if stage["removed"]:
        yield WHY_REMOVED[stage["removed"]]


def why_no_undo(stages: Sequence[Stage]) -> str:
    if len(stages) == 1:
        return "the run has only its first stage."
    if stages[-1]["change"] == "forget":
        return "forgetting rows erases what undo would need. Learn them again to bring them back."
    return "the run keeps no earlier state. It keeps up to --undo-depth, by default one."


def _on_learning(stage: Stage) -> Iterator[str]:
    measure = MEASURES[stage["measure"]]
    name, amount = _NAMES[measure], measure.amount
    if not stage["rows"] and not stage["corrected_rows"]:
        yield f"It knew all {counted(stage['known_rows'], 'row')} already, so no stage was added."
        return
    done = [f"learned {counted(stage['rows'], 'row')}"] if stage["rows"] else []
    if corrected := stage["corrected_rows"]:
        done.append(f"corrected the label of {counted(corrected, 'known row')}")
    yield f"Stage {stage['stage']} {', and '.join(done)}."
    if known := stage["known_rows"]:
        yield f"It knew {counted(known, 'further row')} already, and did not count them again."
    outputs = "tags" if measure is F1 else "classes"
    if measure is not ERROR:
        yield f"New {outputs}: {listed(stage['new_classes']) or 'none'}."
    if found := stage["ahead"]:
        rows = counted(found["rows"], "row") + " of known classes" * (measure is ACCURACY)
        yield f"Before it learned them, its {name} on {rows} was {amount(found['score'])}."
        if _is_far_worse(stage):
            yield (
                f"The stage before had {amount(stage['usual'])}. If these labels are wrong, "
                "`camels undo` takes them back."
            )
    if found := stage["held_out"]:
        rows = counted(found["rows"], "random row")
        yield f"With {rows} of this stage held out, its {name} on them is {amount(found['score'])}."
    if found := stage["test"]:
        yield f"On {counted(found['rows'], 'test row')}, its {name} is {amount(found['score'])}."
    if weights := stage.get("part_weights"):
        shares = ", ".join(f"{listed([name])} {weight:.2f}" for name, weight in weights.items())
        yield f"The inputs' weights, by the held-out rows: {shares}."
    if stage["adapted_share"] is not None:
        yield from _on_adapting(stage)
    what = "Earlier data" if measure is ERROR else f"Earlier {outputs}"
    if found := stage["earlier"]:
        rows = counted(found["rows"], _SOURCES[found["source"]])
        change = f"went from {amount(found['before'])} to {amount(found['after'])}"
        yield f"{'By this stage' if measure is ERROR else what}: on {rows}, the {name} {change}."
    elif stage["stage"] > 1:
        yield f"{what}: what happened is not known, as there are no rows to score. {CANNOT_KNOW}"


def _is_far_worse(stage: Stage) -> bool:
    usual, ahead = stage.get("usual"), stage["ahead"]
    if usual is None or ahead["rows"] < _ROWS_TO_DOUBT or stage["removed"]:
        return False
    is_error = stage["measure"] == ERROR.name
    return bool(ahead["score"] > 5 * usual if is_error else ahead["score"] < usual / 2)


def _on_adapting(stage: Stage) -> Iterator[str]:
    if not stage["encoder_moved"]:
        yield "The encoder stayed as it was, and only the heads learned."
    if share := stage["adapted_share"]:
        yield f"The adapted encoder has {share:.0%} of the vote, and the frozen one the rest."
    else:
        yield "The frozen encoder answers alone, as held-out rows show no clear gain from adapting."


def _on_forgetting(stage: Stage) -> Iterator[str]:
    if stage["rows"]:
        yield f"Stage {stage['stage']} forgot {counted(stage['rows'], 'row')}."
    else:
        yield "None of the rows was found, so nothing was changed."
        yield "A row is found by all its inputs, exactly as they were learned, and not by its id."
    if (missed := stage["never_learned"]) and stage["unlisted_rows"]:
        yield f"Not found, and not subtracted: {counted(missed, 'row')}."
    elif missed:
        yield f"Never learned, and not subtracted: {counted(missed, 'row')}."
    if altered := stage["altered"]:
        yield (
            f"Of those, {altered:,} may be a learned row with other values, or another id or "
            "label. That row stays. Give rows as they were learned."
        )
    if unlisted := stage["unlisted_rows"]:
        yield (
            f"An earlier release learned {counted(unlisted, 'row')} without fingerprints. If the "
            "rows are among those, only a new fit takes them out."
        )
    if not stage["rows"]:
        return
    if equal := stage["equal_left"]:
        yield (
            f"Still learned, as repeats by nature: {counted(equal, 'row')} with the same inputs. "
            "One goes for each that you give."
        )
    if blurred := stage["blurred"]:
        yield (
            f"The columns' scales have changed since {blurred:,} of them came, so those were "
            "subtracted only roughly. Only a new fit leaves no trace of them."
        )
    if emptied := stage["emptied_classes"]:
        yield f"Classes that have no row left, and are gone: {emptied:,}."
    if stage["is_frozen"]:
        yield "The adapted encoder and its stored samples were dropped. The frozen one answers."
    yield (
        "The earlier stages that held them were removed, and this cannot be undone. Copies and "
        "exports outside the run still hold them."
    )


def _class(name: str | None) -> str:
    return "a class" if name is None else f"the class {name!r}"


def _on_retiring(stage: Stage) -> Iterator[str]:
    yield f"Stage {stage['stage']} retired {_class(stage['name'])}."
    if stage["removed"] == "undone":
        return
    yield "It is never answered again."
    yield (
        f"What remains of it: {counted(stage['rows'], 'row')} in the sums, as examples of no "
        "class, and its name. Earlier stages still have it. `camels forget --data` erases the rows."
    )


def _on_renaming(stage: Stage) -> Iterator[str]:
    old, new, rows = _class(stage["name"]), stage["new_name"], counted(stage["rows"], "row")
    if stage["is_joined"]:
        yield f"Stage {stage['stage']} joined {old}, of {rows}, to {_class(new)}."
    else:
        yield f"Stage {stage['stage']} renamed {old}{'' if new is None else f' to {new!r}'}."


def _on_merging(stage: Stage) -> Iterator[str]:
    runs = listed(f"{each['run']} ({counted(each['rows'], 'row')})" for each in stage["sources"])
    yield f"Stage {stage['stage']} merged {runs}."
    if stage["new_classes"]:
        yield f"Classes ({len(stage['new_classes']):,}): {listed(stage['new_classes'])}."
    if renamed := stage["renamed_classes"]:
        yield f"Classes that another run had renamed or joined, and that follow it: {renamed:,}."
    if retired := stage["retired_classes"]:
        yield f"Classes that a run had retired, and that stay so: {retired:,}."
    yield "A row that several of the runs had learned counts once for each."


def _on_undoing(stage: Stage) -> Iterator[str]:
    yield f"Stage {stage['stage']} took back {', and '.join(map(_as_a_noun, stage['undone']))}."


def _as_a_noun(undone: Stage) -> str:
    if undone["change"] != "learn":
        return f"the {'retiring' if undone['change'] == 'retire' else 'renaming'} of a class"
    counts = {"learning": undone["rows"], "correction": undone["corrected_rows"]}
    done = [f"the {name} of {counted(count, 'row')}" for name, count in counts.items() if count]
    return f"{' and '.join(done)} from {undone['data']}"


_ON_EACH = {
    "learn": _on_learning,
    "forget": _on_forgetting,
    "retire": _on_retiring,
    "rename": _on_renaming,
    "merge": _on_merging,
    "undo": _on_undoing,
}
