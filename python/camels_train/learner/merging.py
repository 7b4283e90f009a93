"""Joining learners that were fitted apart."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from camels_train import isolation
from camels_train.data import InputFormat, labels, limits
from camels_train.data.targets import NO_CLASS, Named, Number, Target
from camels_train.errors import UserError
from camels_train.learner import changes, history
from camels_train.learner.history import Record
from camels_train.learner.learner import Learner
from camels_train.messages import listed

_FROM_AN_EARLIER_RELEASE = (
    " An earlier release began one of them, and prepared some inputs otherwise. If that is the "
    "cause, fit it anew."
)


class Run(NamedTuple):
    name: str
    learner: Learner


@isolation.isolated()
def merge(runs: Sequence[Run]) -> tuple[Learner, Record]:
    """The learner with the most rows takes in the others. All of them are changed."""
    for place, run in enumerate(runs):
        for earlier in runs[:place]:
            if reason := _obstacle(earlier.learner, run.learner):
                message = f"{earlier.name} and {run.name} cannot be merged: {reason}."
                if earlier.learner.seen.unlisted_rows or run.learner.seen.unlisted_rows:
                    message += _FROM_AN_EARLIER_RELEASE
                raise UserError(message)
    renamed = _follow_renamings([run.learner for run in runs])
    sources = [{"run": run.name, "rows": run.learner.network.head.rows} for run in runs]
    origins = sorted({each for run in runs for each in _origins(run.learner)})
    learner, *others = sorted(
        (run.learner for run in runs), key=lambda each: -each.network.head.rows
    )
    network, columns = learner.network, len(learner.inputs.columns or ())

    steps = [learner.steps]
    for other in others:
        steps.append(steps[-1] + other.steps)
    formats = [other.inputs for other in others]
    pairs = [(other.network.coder, other.network.head) for other in others]
    learner.inputs = network.coder.merge(network.head, learner.inputs, pairs, steps)
    for other in others:
        if not network.head.has_features_of(other.network.head):
            raise UserError("The runs cannot be merged: their heads have other random features.")

    retired = list(dict.fromkeys(name for run in runs for name in run.learner.seen.retired))
    target = _joined_target([learner.target, *(other.target for other in others)], retired)
    for each in (learner, *others):
        target = _retarget(each, target)
    seen = learner.seen
    if len(learner.inputs.columns or ()) > columns:
        seen = replace(seen, ledger=seen.ledger.before_new_columns(columns))
    for other, inputs, offset in zip(others, formats, steps, strict=False):
        network.head.merge(other.network.head)
        seen = seen.joined(other.seen, _places(inputs, learner.inputs), offset)
    network.solve()

    learner.target, learner.seen = target, replace(seen, retired=retired)
    learner.history, learner.steps = [], steps[-1]
    names = target.names if isinstance(target, Named) else []
    return learner, learner.record(
        "merge",
        rows=network.head.rows,
        new_classes=names,
        sources=sources,
        origins=origins,
        renamed_classes=renamed,
        retired_classes=len(retired),
    )


def _origins(learner: Learner) -> set[str]:
    """The ids of the first stages that its rows go back to. A copy of a run has the same."""
    first = learner.history[0]
    return set(first.get("origins", [first["id"]]))


def _salts(learner: Learner) -> set[str]:
    return {each.salt for each in (learner.seen.ledger.hasher, *learner.seen.ledger.merged)}


def _obstacle(first: Learner, second: Learner) -> str | None:
    both = first, second
    if any(each.network.adapter for each in both):
        return "an encoder that has adapted is unlike any other. Fit the runs without --adapt"
    if _origins(first) & _origins(second) or _salts(first) & _salts(second):
        return "they go back to one run, whose rows would count twice"
    if first.target.kind != second.target.kind:
        one, other = (each.target.kind.replace("numbers", "a number") for each in both)
        return f"one predicts {one}, and the other {other}"
    if (kinds := [each.network.encoder.kind for each in both])[0] != kinds[1]:
        return f"one takes {kinds[0]}, and the other {kinds[1]}"
    if reason := first.network.encoder.difference_from(second.network.encoder):
        return reason
    if reason := first.network.coder.difference(first.inputs, second.inputs):
        return reason
    for name in ("random_features", "seed"):
        values = [getattr(each.settings, name) for each in both]
        if values[0] != values[1]:
            return f"their --{name.replace('_', '-')} differ ({values[0]} and {values[1]})"
    if (
        first.network.head.in_features != second.network.head.in_features
        and not first.inputs.is_raw
    ):
        return "their embeddings have different widths"
    own, theirs = (each.network.head.state_dict()["sums.cross"] for each in both)
    if own.shape == theirs.shape and (own - theirs).abs().max() < 1e-6 * own.abs().max():
        return "they have learned the same rows, which would count twice"
    return None


def _follow_renamings(learners: Sequence[Learner]) -> int:
    """Renames each class that another run has renamed, and says how many there were."""
    former: dict[str, str] = {}
    for each in learners:
        former |= history.former_names(each.history, each.classes)
    former = {old: new for old, new in former.items() if new not in former}  # where runs agree
    outdated = [(each, name) for each in learners for name in each.classes if name in former]
    for each, name in outdated:
        changes.rename(each, name, former[name])
    return len({name for _, name in outdated})


def _joined_target(targets: Sequence[Target], retired: Sequence[str]) -> Target:
    """A class that any run has retired is retired."""
    if not isinstance(targets[0], Named):
        return targets[0]
    names = list(retired)
    for target in targets:
        names = list(dict.fromkeys([*names, *labels.as_known(target.names, names)]))
    names = names[len(retired) :]
    if not names:
        raise UserError(f"The runs have only classes that one has retired: {listed(retired)}.")
    limits.check("the merged run", len(names), limits.CLASSES, "classes", labels.FOR_AMOUNTS)
    return type(targets[0])(names)


def _retarget(learner: Learner, target: Target) -> Target:
    """Gives the target with room for that learner's labels."""
    own, head = learner.target, learner.network.head
    if isinstance(own, Number):
        assert isinstance(target, Number)
        head.map_numbers(own.spread / target.spread, (own.centre - target.centre) / target.spread)
        return target
    assert isinstance(own, Named)
    assert isinstance(target, Named)
    numbers = {name: place for place, name in enumerate(target.names)}
    places = [numbers.get(name, NO_CLASS) for name in labels.as_known(own.names, target.names)]
    head.map_classes(places)
    target, in_ledger = target.taking(own, places)
    learner.seen = replace(learner.seen, ledger=learner.seen.ledger.with_classes_at(in_ledger))
    return target


def _places(inputs: InputFormat, joined: InputFormat) -> list[int]:
    """Of a run's columns among the joined ones."""
    if not inputs.is_raw or not inputs.columns or not joined.columns:
        return list(range(inputs.shape[0]))
    return [joined.columns.index(name) for name in inputs.columns]
