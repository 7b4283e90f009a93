"""Sorting a stage's rows into new ones, known ones and corrections."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from camels_train.config.fitting import FitSettings
from camels_train.data import labels
from camels_train.data.inputs import Array
from camels_train.data.source import Source
from camels_train.data.tags import TagLists
from camels_train.data.targets import Named, Target
from camels_train.errors import AlreadyLearned, UserError
from camels_train.learner import fading, held_out, known_rows, matching, migration, wild_targets
from camels_train.learner.fingerprints import Fingerprints, canonical, earlier_equals
from camels_train.learner.history import Record, former_names
from camels_train.learner.ledger import opened, sealed
from camels_train.learner.seen import Seen
from camels_train.learner.stage_data import Corrections, NewRows, StageData, is_numeric
from camels_train.messages import counted, listed

History = Sequence[Mapping[str, Any]]


def under_todays_names(source: Source, today: Sequence[str], records: Sequence[Record]) -> Source:
    """Files may go on using a class's former name, which must not start that class again."""
    if not (former := former_names(records, today)):
        return source
    parts, met = {}, set[str]()
    for name, part in [("train", source.train), ("test", source.test)]:
        if part is not None and isinstance(part.y, labels.Labels):
            names = labels.as_known(part.y.names, [*today, *former])
            met |= set(names) & set(former)
            parts[name] = replace(part, y=part.y.renamed([former.get(n, n) for n in names]))
    notes = [
        f"The label {old!r} is read as {former[old]!r}, its name today." for old in sorted(met)
    ]
    train, test = parts.get("train", source.train), parts.get("test", source.test)
    return replace(source, train=train, test=test, notes=[*source.notes, *notes])


def admit(
    data: StageData, seen: Seen, before: Target, history: History, settings: FitSettings
) -> StageData:
    """``before`` is the target so far. Data that would do lasting harm is refused."""
    rows_read = data.source.train.count
    data, notes = _without_the_unwanted(data, seen, before)
    part, ledger, rows = data.source.train, seen.ledger, data.identities
    hasher = ledger.hasher if len(ledger) else ledger.hasher.for_first(rows)
    hashes = hasher(rows)
    y = data.target.places(part) if isinstance(data.target, Named) else np.asarray(part.y)
    answers = (canonical(y) if is_numeric(part) else y).view(np.uint64)
    id_column = part.ids.column if part.ids else ""
    may_start_anew = not part.ids or known_rows.may_start_anew(part.ids.values)
    own = Fingerprints(*hashes[:3], answers, id_column, rows.are_detailed, may_start_anew)
    old = ledger.comparable(rows, hashes, is_numeric(part)).beside(own)

    pairs = _corrections(old, own, part.for_encoder is not None, settings)
    corrected = old.answers.copy()
    corrected[pairs.learned] = own.answers[pairs.given]
    old = replace(old, answers=corrected)
    is_corrected = np.isin(np.arange(part.count), pairs.given)
    stages, are_ids_stated = [] if len(pairs.given) else history, bool(settings.id_column)
    known = known_rows.find(old, own, stages, settings.known_rows, are_ids_stated, is_corrected)
    stage = known.stage
    if seen.version_1_inputs and settings.known_rows != "learn" and not stage:
        stage = migration.stage_of_version_1(part, data.target, seen.version_1_inputs, history)
    if stage:
        raise AlreadyLearned(
            f"Stage {stage} has learned this data already, and it would count twice. If these "
            "are further rows that only equal its own, give --known-rows learn."
        )

    is_new = ~known.mask
    corrections = None
    if len(pairs.given):
        was, seals = ledger.classes[pairs.learned], None
        if is_numeric(part):
            seals = ledger.seals_of(pairs.learned, rows, pairs.given)
            was = opened(ledger.fingerprints.answers[pairs.learned], seals)
        corrections = Corrections(
            part.subset(torch.from_numpy(pairs.given)), pairs.learned, was, seals
        )
    if is_numeric(part) and not settings.keep_outliers:
        is_changing = is_new | is_corrected
        if is_changing.any():
            wild_targets.check(
                seen.targets, part.subset(torch.from_numpy(np.flatnonzero(is_changing)))
            )

    new, target = None, data.target
    if is_new.any():
        if not is_new.all():
            data = replace(data.only(is_new, before), target=target)
        repeats = earlier_equals(np.append(old.contents, own.contents[is_new]))[len(old) :]
        kept = replace(own, answers=sealed(y, hashes.seals)) if is_numeric(part) else own
        new = NewRows(kept.subset(is_new), hasher, *_weighing(data, seen, repeats, settings))
    known_count = int((~is_new).sum()) - len(set(pairs.given))
    if known_count:
        notes.append(f"Known already, and not learned again: {counted(known_count, 'row')}.")
    return data.with_findings(
        remarks=[*(data.remarks if new else []), *notes, *known.notes],
        rows_read=rows_read,
        known_rows=known_count,
        digests=own.digests(),
        new=new,
        corrections=corrections,
    )


def _without_the_unwanted(
    data: StageData, seen: Seen, before: Target
) -> tuple[StageData, list[str]]:
    part, notes = data.source.train, []
    is_wanted = np.ones(part.count, bool)
    if part.weights is not None and not (is_wanted := part.weights > 0).all():
        notes.append(f"Left out: {counted((~is_wanted).sum(), 'row')} with a weight of zero.")
    if isinstance(part.y, labels.Labels) and seen.retired:
        names = np.array(labels.as_known(part.y.names, [*before.names, *seen.retired]), object)
        is_retired = np.isin(names, np.array(seen.retired, object))
        if is_retired.any() and isinstance(part.y, TagLists):  # the rows still teach other tags
            notes.append(f"Left out: the retired tags {listed(names[is_retired])}.")
            rest = replace(part, y=part.y.renamed(np.where(is_retired, "", names).tolist()))
            source = replace(data.source, train=rest)
            data = replace(data, source=source, target=before.extended(rest))
        elif is_retired.any():
            rows = counted(is_retired[part.y.codes].sum(), "row")
            notes.append(f"Left out: {rows} of retired classes ({listed(names[is_retired])}).")
            is_wanted = is_wanted & ~is_retired[part.y.codes]
    if not is_wanted.any():
        raise UserError(f"{part.name} has no row to learn. {' '.join(notes)}")
    return (data if is_wanted.all() else data.only(is_wanted, before)), notes


def _corrections(
    old: Fingerprints, new: Fingerprints, are_texts: bool, settings: FitSettings
) -> matching.Pairs:
    if settings.known_rows == "learn":
        return matching.Pairs.none()
    return matching.corrections(
        old,
        new,
        have_ids=bool(settings.id_column) or not known_rows.ids_start_anew(old, new),
        are_unique=are_texts or new.are_detailed,
        are_known=settings.known_rows == "skip",
    )


def _weighing(
    data: StageData, seen: Seen, repeats: Array, settings: FitSettings
) -> tuple[Array, torch.Tensor | None, float]:
    """The new rows' weights, which of them are held out, and how far the earlier ones fade."""
    part, mask, left = data.source.train, None, 1.0
    weights = np.ones(part.count) if part.weights is None else part.weights
    if half_life := settings.half_life:
        weights = weights * fading.within(part, half_life)
        left = float(fading.share_left(part.count, half_life))
        if (positions := fading.positions(part)) is not None:
            mask = held_out.by_time(seen.clock + positions, half_life)
    # A run with stages of format 1 goes on choosing at random.
    if mask is None and data.inputs.is_raw and not seen.version_1_inputs:
        mask = held_out.by_contents(data.identities, part.y, repeats, settings.seed)
    return weights, mask, left
