"""`camels predict`."""

import csv
import io
import warnings
from pathlib import Path
from typing import Any

import click

from camels_train.cli import _flags
from camels_train.errors import UserError
from camels_train.report.cells import for_spreadsheets

_OUTPUT = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("source", metavar="INPUT", type=click.Path(exists=True, path_type=Path))
@click.option("--out", type=_OUTPUT, help="The CSV file to write.  [default: standard output]")
@click.option("--embeddings", type=_OUTPUT, help="An .npy file for the unit embeddings.")
@click.option("--overwrite", is_flag=True, help="Replace those files if they exist.")
@_flags.setting_flags(only=("label_column", "decimal", "device"))
def predict(
    run: Path,
    source: Path,
    out: Path | None,
    embeddings: Path | None,
    overwrite: bool,
    **flags: Any,
) -> None:
    """Label INPUT: an image, a folder of images, an .npz, an .npy or a .csv.

    If INPUT has labels, the accuracy is shown too.
    """
    for path in filter(None, (out, embeddings)):
        if path.exists() and not overwrite:
            raise UserError(f"{path} exists. Replace it with --overwrite, or choose another name.")

    import numpy as np

    from camels_train.config.unused import unused_by_reader
    from camels_train.runs.files import write_atomically
    from camels_train.runs.prediction import load_predictor, predict_file

    given = _flags.given(flags)
    predictor = load_predictor(run, {"device": "cpu", "decimal": "auto"} | given)
    query, (labels, confidence, vectors) = predict_file(predictor, source)
    for sentence in unused_by_reader(given, query.settings_read, str(source)):
        warnings.warn(sentence, stacklevel=1)
    if flags["label_column"] and query.labels is None:
        raise UserError(f"{source} has no column named {flags['label_column']!r}.")
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    writer.writerow(["input", "label", "confidence"])
    for name, label, chance in zip(query.names, labels, confidence.tolist(), strict=True):
        writer.writerow([for_spreadsheets(name), for_spreadsheets(label), f"{chance:.4f}"])
    content = table.getvalue().encode(errors="replace")
    if embeddings:
        array = io.BytesIO()
        np.save(array, vectors.numpy())
        write_atomically(embeddings, array.getvalue())
    if out:
        write_atomically(out, content)
    else:
        click.echo(content, nl=False)
    if query.labels and any(query.labels) and set(query.labels).isdisjoint(predictor.classes):
        click.echo("None of the input's labels is a class of the model: no accuracy.", err=True)
    elif right := [a == b for a, b in zip(query.labels or (), labels, strict=False) if a]:
        share = sum(right) / len(right)
        click.echo(f"Accuracy on the {len(right):,} labelled inputs: {share:.2%}", err=True)
