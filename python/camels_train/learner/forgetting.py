"""Erasing rows from a learner."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from camels_train import isolation
from camels_train.config.options import changed
from camels_train.data import Query, labels, scratch
from camels_train.data.inputs import Array
from camels_train.data.targets import NO_CLASS, Named, Tags
from camels_train.errors import UserError
from camels_train.learner import history, matching
from camels_train.learner.fingerprints import Fingerprints, Identities, canonical
from camels_train.learner.history import Record
from camels_train.learner.learner import Learner
from camels_train.learner.ledger import opened
from camels_train.learner.matching import Pairs
from camels_train.messages import counted

_UNLABELLED, _OTHER_CLASS = -2, -3
_LEAST_LEFT = 1e-4  # of the weight that goes, for the rest to stand out from rounding errors


class _Found(NamedTuple):
    pairs: Pairs
    y: Array  # of each learned row: its class's place, or its number
    never_learned: int
    altered: int  # of those, the ones with the id, the core or the inputs of a learned row
    equal_left: int  # learned rows that have the inputs of a given one, and stay


@isolation.isolated()
def forget(learner: Learner, query: Query, frozen: bool) -> Record:
    """Changes nothing unless a row is found. ``frozen`` allows it to drop an adapted encoder."""
    seen, network = learner.seen, learner.network
    id_column = seen.ledger.fingerprints.id_column
    ids = query.ids(id_column) if query.ids and id_column else None
    rows = Identities.of(query, ids, lambda: query.samples)
    found = _find(learner, rows, query)
    learned, given = found.pairs
    counts = {
        "rows": len(learned),
        "never_learned": found.never_learned,
        "altered": found.altered,
        "equal_left": found.equal_left,
        "unlisted_rows": seen.unlisted_rows,
        "blurred": 0,
        "emptied_classes": 0,
        "is_frozen": False,
    }
    if len(learned) == 0:
        return learner.unchanged("forget", **counts)
    _check_that_it_can(learner, found, frozen)
    if network.adapter:
        network.freeze()
        learner.settings, counts["is_frozen"] = changed(learner.settings, adapt=False), True

    entries, numbers = seen.ledger.entries.subset(learned), torch.from_numpy(given)
    own = query.for_encoder
    held = network.encoder.hold(query.samples.subset(numbers), own and scratch.chosen(own, given))
    z = network.through_trunk(held, learner.reading.image_cache).x
    y = learner.target.of_stored(found.y)
    ledger = seen.ledger.without(learned)
    counts["blurred"] = network.coder.count_blurred(entries.steps)
    network.remove(z, y, entries)
    cells = None if rows.cells is None else rows.cells[given]
    learner.inputs = network.coder.forget(
        learner.inputs, z, cells, entries.steps, ledger.entries.steps
    )
    targets = seen.targets if isinstance(learner.target, Named) else seen.targets.minus(found.y)
    learner.seen = replace(seen, ledger=ledger, targets=targets)
    names = learner.classes
    if not learner.drop_empty_classes():
        network.solve()
    network.prepare_for([z[:0]], learner.steps + 1)  # a table's coding may have to follow
    if not network.head.is_tuned:
        network.solve()

    counts["emptied_classes"] = len(names) - len(learner.classes)
    staying = {*learner.classes, *seen.retired}
    former = history.former_names(learner.history, staying)
    learner.history = history.with_only(learner.history, {*former, *staying})
    emptied_steps = history.steps_to_anonymise(learner.history, ledger.entries.steps.tolist())
    first = int(entries.steps.min())
    return learner.record("forget", removes_from=first, emptied_steps=emptied_steps, **counts)


def _check_that_it_can(learner: Learner, found: _Found, frozen: bool) -> None:
    seen, learned = learner.seen, found.pairs.learned
    if learner.network.adapter and not frozen:
        raise UserError(
            f"The encoder has adapted, and {counted(len(learned), 'row')} cannot be taken out of "
            "its weights. Nothing was changed. Give --frozen to drop the adapted encoder and its "
            "stored samples, and to go on with the frozen encoder's head, which can forget."
        )
    if learner.target.kind == "classes":  # the rows of retired classes give no answer
        are_all = sum(learner.network.head.class_sizes) == (found.y != NO_CLASS).sum()
    else:
        are_all = len(seen.ledger) + seen.unlisted_rows == len(learned)
    if are_all:
        raise UserError("These are all the rows that the model has. Delete it instead.")
    weights = seen.ledger.entries.weights
    weight_left = np.delete(weights, learned).sum() + seen.unlisted_rows
    if weight_left < _LEAST_LEFT * weights[learned].sum():
        raise UserError(
            "Beside these rows, all others have faded or weigh so little that the sums have lost "
            "them. Nothing was changed. Learn newer rows first, or undo these, or fit anew."
        )


def _classes(learner: Learner, names: list[str]) -> Array:
    """A class may be given by any name that it has had."""
    places = dict.fromkeys(learner.seen.retired, NO_CLASS)
    places |= {name: place for place, name in enumerate(learner.classes)}
    places |= {
        old: places[new] for old, new in history.former_names(learner.history, places).items()
    }
    known = labels.as_known(names, list(places))
    return np.array([places.get(name, _OTHER_CLASS) if name else _UNLABELLED for name in known])


def _places(learner: Learner, given: list[Any]) -> Array:
    """Each row's label as the ledger has it."""
    if not isinstance(learner.target, Tags):
        return _classes(learner, given)
    names = list({name for each in given for name in each or ()})
    places = dict(zip(names, _classes(learner, names).tolist(), strict=True))
    sets = {frozenset(each): place for place, each in enumerate(learner.target.sets)}
    own = (frozenset(places[name] for name in each or ()) - {NO_CLASS} for each in given)
    is_labelled = [isinstance(each, list) for each in given]
    return np.where(is_labelled, [sets.get(each, _OTHER_CLASS) for each in own], _UNLABELLED)


def _find(learner: Learner, rows: Identities, query: Query) -> _Found:
    ledger, is_numeric = learner.seen.ledger, not isinstance(learner.target, Named)
    given = query.labels
    hashes = ledger.hasher(rows)
    old, count = ledger.comparable(rows, hashes, is_numeric), len(hashes.inputs)
    if is_numeric:
        numbers = np.full(count, np.nan) if given is None else np.asarray(given, float)
        answers, is_labelled = canonical(numbers).view(np.uint64), ~np.isnan(numbers)
    else:
        places = _places(learner, [""] * count if given is None else list(given))
        answers, is_labelled = places.astype(np.int64).view(np.uint64), places != _UNLABELLED
    own = Fingerprints(hashes.inputs, hashes.cores, hashes.ids, answers)
    are_unique = query.for_encoder is not None or rows.are_detailed
    pairs = matching.to_forget(old, own, is_labelled, are_unique)

    y = ledger.classes[pairs.learned]
    if is_numeric:
        seals = ledger.seals_of(pairs.learned, rows, pairs.given)
        y = opened(ledger.fingerprints.answers[pairs.learned], seals)
    stays = ~np.isin(np.arange(len(old)), pairs.learned)
    is_missed = ~np.isin(np.arange(count), pairs.given)
    if are_unique:  # the same row may be given twice
        is_missed &= ~np.isin(own.inputs, old.inputs[pairs.learned])
    is_altered = np.isin(own.inputs, old.inputs[stays])
    is_altered |= np.isin(own.cores, old.cores[stays]) & are_unique
    is_altered |= np.isin(own.ids, old.ids[stays]) & (own.ids != 0)
    equal_left = np.isin(old.inputs[stays], own.inputs[pairs.given]).sum()
    return _Found(
        pairs, y, int(is_missed.sum()), int((is_altered & is_missed).sum()), int(equal_left)
    )
