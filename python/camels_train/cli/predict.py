"""`camels predict`."""

import contextlib
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from camels_train.cli import _flags, display, terminal
from camels_train.config.settings import FOR_PREDICTING
from camels_train.errors import UserError
from camels_train.report import answers, cells

if TYPE_CHECKING:
    from camels_train.data import Query

_OUTPUT = click.Path(dir_okay=False, path_type=Path)
_BYTES_AT_ONCE = 2**24  # of a table that waits for standard output
_Table = answers.Values | answers.Labels | answers.Tags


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

    from camels_train.config.unused import describe_unused, unread
    from camels_train.data.targets import Classes, Tags
    from camels_train.serving.class_names import ClassNames
    from camels_train.serving.opening import open_run
    from camels_train.store.files import replacing

    given = _flags.given(flags)
    opened = open_run(run, given.pop("device", "cpu"))
    model = opened.model(stage)
    threshold = model.threshold_for(reject)
    names, number = ClassNames(opened.records), stage or len(opened.ids)
    today = names.of_data, lambda classes: names.of_stage(classes, number)
    k = 1 if top_k is None and isinstance(model.target, Classes) else top_k
    table: _Table = answers.Values()
    if k is not None:
        table = answers.Labels(model.classes, model.checked_top_k(k), *today)
    elif isinstance(model.target, Tags):
        table = answers.Tags(model.classes, model.settings_for(given).tag_separator, *today)
    can_be_scored = k is None or isinstance(model.target, Classes)
    is_shown, rejected = not out and terminal.is_watched(), 0

    # All is answered before a file takes its place, or anything is shown.
    with contextlib.ExitStack() as files, tempfile.SpooledTemporaryFile(_BYTES_AT_ONCE) as waiting:
        with display.progress():
            query = model.read_query(source, given)
            for sentence in describe_unused(given, [unread(query.settings_read, str(source))]):
                warnings.warn(sentence, stacklevel=1)
            if flags["label_column"] and query.labels is None:
                raise UserError(f"{source} has no column named {flags['label_column']!r}.")
            file = files.enter_context(replacing(out)) if out else waiting
            array = files.enter_context(replacing(embeddings)) if embeddings else None
            for rows, own in model.answers(query):
                found = model.decide(own, threshold) if k is None else model.rank(own, k, threshold)
                lines = _lines(table, query, rows, found)
                if is_shown:
                    lines = (list(map(cells.escaped, line)) for line in lines)
                file.write(cells.as_csv(lines).encode(errors="replace"))
                if array:
                    _append(array, own.embeddings.numpy(), rows, len(query.samples))
                rejected += int(own.are_under(threshold).sum())
                if query.labels is not None and can_be_scored:
                    table.compare(found, query.labels[rows])
        waiting.seek(0)
        parts = iter(partial(waiting.readlines, _BYTES_AT_ONCE), [])
        terminal.write_data(b"".join(lines).decode() for lines in parts)
    if threshold is not None:
        terminal.tell(
            f"Rejected: {rejected:,} of {len(query.samples):,} inputs "
            f"({rejected / len(query.samples):.1%}), whose `known` is under {threshold:.4f}"
        )
    for remark in table.remarks():
        terminal.tell(remark)


def _lines(table: _Table, query: "Query", rows: slice, found: Any) -> Iterator[list[str]]:
    """The first rows come with the header."""
    known = [] if found.known is None else [f"{value:z.4f}" for value in found.known.tolist()]
    if rows.start == 0:
        yield ["input", *table.header(), *(["known"] if known else [])]
    for row, (name, own) in enumerate(zip(query.names[rows], table.cells(found), strict=True)):
        yield [name, *own, *known[row : row + 1]]


def _append(file: IO[bytes], z: Any, rows: slice, count: int) -> None:
    """To an .npy file of ``count`` rows."""
    from numpy.lib import format as npy

    if rows.start == 0:
        header = {"descr": z.dtype.str, "fortran_order": False, "shape": (count, z.shape[1])}
        npy.write_array_header_1_0(file, header)
    file.write(z.tobytes())
