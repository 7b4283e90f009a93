"""`camels predict`."""

import csv
import io
import math
import warnings
from pathlib import Path
from statistics import fmean
from typing import Any

import click

from camels_train.cli import _flags, display
from camels_train.config.settings import FOR_PREDICTING
from camels_train.engine.metrics import ERROR
from camels_train.errors import UserError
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
@_flags.setting_flags(only=(*FOR_PREDICTING, "device"))
def predict(
    run: Path,
    source: Path,
    out: Path | None,
    embeddings: Path | None,
    overwrite: bool,
    **flags: Any,
) -> None:
    """Label INPUT: a table, an image, a folder of images, an .npz or an .npy.

    If INPUT has labels, the accuracy or the error is shown too.
    """
    for path in filter(None, (out, embeddings)):
        if path.exists() and not overwrite:
            raise UserError(f"{path} exists. Replace it with --overwrite, or choose another name.")

    import numpy as np

    from camels_train.config.unused import unused_by_reader
    from camels_train.runs.files import write_atomically
    from camels_train.runs.prediction import Estimate, load_predictor, predict_file

    given = _flags.given(flags)
    predictor = load_predictor(run, given.pop("device", "cpu"))
    with display.progress():
        query, found = predict_file(predictor, source, {"decimal": "auto"} | given)
    for sentence in unused_by_reader(given, query.settings_read, str(source)):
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
        writer.writerow(["input", "label", "confidence"])
        chances = (f"{chance:.4f}" for chance in found.confidence.tolist())
        writer.writerows(zip(names, map(for_spreadsheets, found.labels), chances, strict=True))
        score = _accuracy(found.labels, query.labels, predictor.classes)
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
