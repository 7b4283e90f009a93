"""`camels predict`."""

import csv
import io
import math
import warnings
from pathlib import Path
from statistics import fmean
from typing import Any

import click

from camels_train import api
from camels_train.cli import _flags, display
from camels_train.config.settings import FOR_PREDICTING
from camels_train.errors import UserError
from camels_train.metrics import ERROR
from camels_train.report.cells import for_spreadsheets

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
    for path in filter(None, (out, embeddings)):
        if path.exists() and not overwrite:
            raise UserError(f"{path} exists. Replace it with --overwrite, or choose another name.")

    import numpy as np

    from camels_train.config.unused import describe_unused, unread
    from camels_train.data.targets import Classes, Estimate
    from camels_train.store.files import write_atomically

    given = _flags.given(flags)
    predictor = api.load(run, device=given.pop("device", "cpu"), stage=stage)
    with display.progress():
        query = predictor.read_query(source, given)
        found: Any
        if top_k is None and not isinstance(predictor.target, Classes):
            found = predictor.target.predict(*predictor.answer(query))
        else:
            found = predictor.rank(query, 1 if top_k is None else top_k)
    for sentence in describe_unused(given, [unread(query.settings_read, str(source))]):
        warnings.warn(sentence, stacklevel=1)
    if flags["label_column"] and query.labels is None:
        raise UserError(f"{source} has no column named {flags['label_column']!r}.")
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    names = map(for_spreadsheets, query.names)
    if isinstance(found, Estimate):
        writer.writerow(["input", "value"])
        writer.writerows(zip(names, (f"{v:.10g}" for v in found.values.tolist()), strict=True))
        score = _error(found.values.tolist(), query.labels)
    else:
        ranks = ["", *(f"_{rank + 1}" for rank in range(1, found.confidence.shape[1]))]
        writer.writerow(
            ["input", *(f"{kind}{rank}" for rank in ranks for kind in ("label", "confidence"))]
        )
        for name, labels, chances in zip(
            names, found.labels, found.confidence.tolist(), strict=True
        ):
            pairs = zip(map(for_spreadsheets, labels), map("{:.4f}".format, chances), strict=True)
            writer.writerow([name, *(cell for pair in pairs for cell in pair)])
        score = _accuracy([labels[0] for labels in found.labels], query.labels, predictor.classes)
    content = table.getvalue().encode(errors="replace")
    if embeddings:
        array = io.BytesIO()
        np.save(array, found.embeddings.numpy())
        write_atomically(embeddings, array.getvalue())
    if out:
        write_atomically(out, content)
    else:
        click.echo(content, nl=False)
    if score:
        click.echo(score, err=True)
