"""`camels predict`."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import click

from camels_train import api
from camels_train.cli import _flags, display, terminal
from camels_train.config.settings import FOR_PREDICTING
from camels_train.errors import UserError
from camels_train.metrics import ERROR
from camels_train.report import cells

_OUTPUT = click.Path(dir_okay=False, path_type=Path)


def _accuracy(predicted: list[str], truth: Any, classes: list[str]) -> str | None:
    if not truth or not any(truth):
        return None
    if set(truth).isdisjoint(classes):
        return "None of the input's labels is a class of the model: no accuracy."
    right = [label == own for label, own in zip(truth, predicted, strict=True) if label]
    return f"Accuracy on the {len(right):,} labelled inputs: {fmean(right):.2%}"


def _error(predicted: list[float], truth: Any) -> str | None:
    pairs = [] if truth is None else zip(truth.tolist(), predicted, strict=True)
    if not (errors := [abs(value - own) for value, own in pairs if math.isfinite(value)]):
        return None
    return (
        f"Mean absolute error on the {len(errors):,} labelled inputs: {ERROR.amount(fmean(errors))}"
    )


def _value_rows(names: Sequence[str], values: list[float]) -> Iterator[list[str]]:
    yield ["input", "value"]
    for name, value in zip(names, values, strict=True):
        yield [name, f"{value:.10g}"]


def _label_rows(names: Sequence[str], ranking: Any) -> Iterator[list[str]]:
    ranks = ["", *(f"_{rank + 1}" for rank in range(1, ranking.confidence.shape[1]))]
    yield ["input", *(f"{kind}{rank}" for rank in ranks for kind in ("label", "confidence"))]
    for name, labels, chances in zip(
        names, ranking.labels, ranking.confidence.numpy(), strict=True
    ):
        pairs = zip(labels, map("{:.4f}".format, chances.tolist()), strict=True)
        yield [name, *(cell for pair in pairs for cell in pair)]


@click.command()
@click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("source", metavar="INPUT", type=click.Path(exists=True, path_type=Path))
@click.option("--out", type=_OUTPUT, help="The CSV file to write.  [default: standard output]")
@click.option("--embeddings", type=_OUTPUT, help="An .npy file for the unit embeddings.")
@click.option("--overwrite", is_flag=True, help="Replace those files if they exist.")
@click.option("--stage", type=int, help="The stage that answers, from 1.  [default: the newest]")
@click.option("--top-k", type=int, help="Also give the next best labels, up to this many in all.")
@_flags.setting_flags(only=(*FOR_PREDICTING, "device"))
def predict(
    run: Path,
    source: Path,
    out: Path | None,
    embeddings: Path | None,
    overwrite: bool,
    stage: int | None,
    top_k: int | None,
    **flags: Any,
) -> None:
    """Label INPUT: a table, an image, a folder of images, an .npz, an .npy, or a .txt of texts.

    If INPUT has labels, the accuracy or the error is shown too.
    """
    if out and embeddings and out.resolve() == embeddings.resolve():
        raise UserError("--out and --embeddings name the same file.")
    for path in filter(None, (out, embeddings)):
        if path.exists() and not overwrite:
            raise UserError(f"{path} exists. Replace it with --overwrite, or choose another name.")

    import numpy as np

    from camels_train.config.unused import describe_unused, unread
    from camels_train.data.targets import Classes, Estimate
    from camels_train.store.files import replacing

    given = _flags.given(flags)
    predictor = api.load(run, device=given.pop("device", "cpu"), stage=stage)
    with display.progress():
        query = predictor.read_query(source, given)
        found: Any
        if top_k is None and not isinstance(predictor.target, Classes):
            found = predictor.target.predict(*predictor.answer(query)[:2])
        else:
            found = predictor.rank(query, 1 if top_k is None else top_k)
    for sentence in describe_unused(given, [unread(query.settings_read, str(source))]):
        warnings.warn(sentence, stacklevel=1)
    if flags["label_column"] and query.labels is None:
        raise UserError(f"{source} has no column named {flags['label_column']!r}.")
    if isinstance(found, Estimate):
        rows = _value_rows(query.names, found.values.tolist())
        score = _error(found.values.tolist(), query.labels)
    else:
        rows = _label_rows(query.names, found)
        score = _accuracy([labels[0] for labels in found.labels], query.labels, predictor.classes)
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
    if score:
        terminal.tell(score)
