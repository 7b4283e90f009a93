"""`camels predict`."""

import contextlib
import json
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import click

from camels_train.cli import _flags, display, terminal
from camels_train.config.settings import FOR_PREDICTING
from camels_train.errors import UserError
from camels_train.metrics import ERROR
from camels_train.report import cells

_OUTPUT = click.Path(dir_okay=False, path_type=Path)


def _on_labels(predicted: list[str], truth: Sequence[str], classes: list[str]) -> Iterator[str]:
    """A rejected input has "" in ``predicted``, and one without a label in ``truth``."""
    pairs = [(label, own) for label, own in zip(truth, predicted, strict=True) if label]
    if not pairs:
        return
    if set(truth).isdisjoint(classes):
        yield "None of the input's labels is a class of the model: no accuracy."
        return
    right = [label == own for label, own in pairs if own]
    yield from _on_score("Accuracy", right, len(pairs), "{:.2%}".format)
    in_model = set(classes)
    others = [own for label, own in pairs if label not in in_model]
    if others and "" in predicted:
        yield (
            f"Rejected among those whose label is no class of the model: {others.count(''):,} of "
            f"{len(others):,}"
        )


def _on_tags(
    found: Any, truth: list[Any], today: Callable[[list[str]], list[str]]
) -> Iterator[str]:
    """``today`` gives the predicted tags the names that they have in ``truth``."""
    is_rejected = found.probabilities[:, 0].isnan().tolist()
    rows = zip(found.labels, truth, is_rejected, strict=True)
    pairs = [(set(today(own)), set(tags)) for own, tags, no in rows if tags is not None and not no]
    if total := sum(len(own) + len(tags) for own, tags in pairs):
        score = 2 * sum(len(own & tags) for own, tags in pairs) / total
        yield f"Micro F1 on the {len(pairs):,} labelled inputs that were answered: {score:.2%}"


def _on_values(predicted: list[float], truth: Any) -> Iterator[str]:
    pairs = [] if truth is None else zip(truth.tolist(), predicted, strict=True)
    if errors := [abs(value - own) for value, own in pairs if math.isfinite(value)]:
        answered = [error for error in errors if not math.isnan(error)]
        yield from _on_score("Mean absolute error", answered, len(errors), ERROR.amount)


def _on_score(
    name: str, scores: Sequence[float], labelled: int, amount: Callable[[float], str]
) -> Iterator[str]:
    """``scores`` has one for each labelled input that was answered."""
    if not scores:
        yield f"Every labelled input was rejected: no {name.lower()}."
        return
    which = "" if len(scores) == labelled else f" that were answered, of {labelled:,}"
    yield f"{name} on the {len(scores):,} labelled inputs{which}: {amount(fmean(scores))}"


def _on_rejecting(known: Any, threshold: float) -> str:
    count = int((known < threshold).sum())
    return (
        f"Rejected: {count:,} of {len(known):,} inputs ({count / len(known):.1%}), whose `known` "
        f"is under {threshold:.4f}"
    )


def _cell(number: float, form: str) -> str:
    return "" if math.isnan(number) else format(number, form)


def _value_rows(names: Sequence[str], values: list[float]) -> Iterator[list[str]]:
    yield ["input", "value"]
    for name, value in zip(names, values, strict=True):
        yield [name, _cell(value, ".10g")]


def _label_rows(names: Sequence[str], ranking: Any) -> Iterator[list[str]]:
    ranks = ["", *(f"_{rank + 1}" for rank in range(1, ranking.confidence.shape[1]))]
    yield ["input", *(f"{kind}{rank}" for rank in ranks for kind in ("label", "confidence"))]
    for name, labels, chances in zip(
        names, ranking.labels, ranking.confidence.numpy(), strict=True
    ):
        pairs = zip(labels, (_cell(chance, ".4f") for chance in chances.tolist()), strict=True)
        yield [name, *(cell for pair in pairs for cell in pair)]


def _tag_rows(
    names: Sequence[str], found: Any, tags: list[str], separator: str
) -> Iterator[list[str]]:
    """Without a separator, a row's tags are a JSON array."""
    yield ["input", "tags", *(f"probability_{tag}" for tag in tags)]
    for name, own, chances in zip(names, found.labels, found.probabilities.numpy(), strict=True):
        cell = separator.join(own) if separator else json.dumps(own, ensure_ascii=False)
        is_rejected = math.isnan(chances[0])
        yield [name, "" if is_rejected else cell, *(_cell(c, ".4f") for c in chances.tolist())]


def _with_known(rows: Iterator[list[str]], known: list[float]) -> Iterator[list[str]]:
    yield [*next(rows), "known"]
    for row, value in zip(rows, known, strict=True):
        yield [*row, f"{value:z.4f}"]


@click.command()
@click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("source", metavar="INPUT", type=click.Path(exists=True, path_type=Path))
@click.option("--out", type=_OUTPUT, help="The CSV file to write.  [default: standard output]")
@click.option("--embeddings", type=_OUTPUT, help="An .npy file for the unit embeddings.")
@click.option("--overwrite", is_flag=True, help="Replace those files if they exist.")
@click.option("--stage", type=int, help="The stage that answers, from 1.  [default: the newest]")
@click.option("--top-k", type=int, help="Also give the next best labels, up to this many in all.")
@click.option(
    "--reject",
    metavar="RATE",
    help="Leave the least known inputs unanswered, and about this share of familiar ones, as 0.05.",
)
@_flags.setting_flags(only=(*FOR_PREDICTING, "device"))
def predict(
    run: Path,
    source: Path,
    out: Path | None,
    embeddings: Path | None,
    overwrite: bool,
    stage: int | None,
    top_k: int | None,
    reject: str | None,
    **flags: Any,
) -> None:
    """Label INPUT: a table, an image, a folder, an .npz, an .npy, or a .txt of texts.

    A run of `camels fit` adds the column `known`, which is higher for inputs like those learned.
    If INPUT has labels, the accuracy or the error is shown too.
    """
    if out and embeddings and out.resolve() == embeddings.resolve():
        raise UserError("--out and --embeddings name the same file.")
    for path in filter(None, (out, embeddings)):
        if path.exists() and not overwrite:
            raise UserError(f"{path} exists. Replace it with --overwrite, or choose another name.")

    import numpy as np

    from camels_train.config.unused import describe_unused, unread
    from camels_train.data.answers import Estimate, Tagged
    from camels_train.data.targets import Classes
    from camels_train.serving.class_names import ClassNames
    from camels_train.serving.opening import open_run
    from camels_train.store.files import replacing

    given = _flags.given(flags)
    opened = open_run(run, given.pop("device", "cpu"))
    predictor = opened.model(stage)
    threshold = predictor.threshold_for(reject)
    with display.progress():
        query = predictor.read_query(source, given)
        found: Any
        if top_k is None and not isinstance(predictor.target, Classes):
            found = predictor.decide(query, threshold)
        else:
            found = predictor.rank(query, 1 if top_k is None else top_k, threshold)
    for sentence in describe_unused(given, [unread(query.settings_read, str(source))]):
        warnings.warn(sentence, stacklevel=1)
    if flags["label_column"] and query.labels is None:
        raise UserError(f"{source} has no column named {flags['label_column']!r}.")
    remarks = [] if threshold is None else [_on_rejecting(found.known, threshold)]
    names, number = ClassNames(opened.records), stage or len(opened.ids)
    if isinstance(found, Tagged):
        separator = predictor.settings_for(given).tag_separator
        rows = _tag_rows(query.names, found, predictor.classes, separator)
        if query.labels is not None:
            truth = [tags and names.of_data(tags) for tags in query.labels]
            remarks += _on_tags(found, truth, lambda tags: names.of_stage(tags, number))
    elif isinstance(found, Estimate):
        rows = _value_rows(query.names, found.values.tolist())
        remarks += _on_values(found.values.tolist(), query.labels)
    else:
        rows = _label_rows(query.names, found)
        if query.labels is not None and isinstance(predictor.target, Classes):
            best = names.of_stage([labels[0] for labels in found.labels], number)
            classes = names.of_stage(predictor.classes, number)
            remarks += _on_labels(best, names.of_data(list(query.labels)), classes)
    if found.known is not None:
        rows = _with_known(rows, found.known.tolist())
    if not out and terminal.is_watched():
        rows = (list(map(cells.escaped, row)) for row in rows)
    table = cells.as_csv(rows)
    # Both files are whole before either takes its place.
    with contextlib.ExitStack() as files:
        if out:
            files.enter_context(replacing(out)).write(table.encode(errors="replace"))
        if embeddings:
            np.save(files.enter_context(replacing(embeddings)), found.embeddings.numpy())
    if not out:
        terminal.write_data(table)
    for remark in remarks:
        terminal.tell(remark)
