"""Images: in folders named after their classes, in lists, or as the one input of a table."""

import hashlib
import math
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from camels_train import pixels, progress, sharing
from camels_train.config.settings import DataSettings
from camels_train.data import folders, formats, labels, layouts, limits, parsers, scratch, tags
from camels_train.data.inputs import Array, InputFormat, rows_of
from camels_train.data.samples import Samples, tensor_of
from camels_train.data.source import Part, Prior, Query, Source
from camels_train.errors import UserError
from camels_train.messages import counted, listed, refuse
from camels_train.pixels import Picture

_FILES_FOR_PROCESSES, _BYTES_PER_JOB = 4096, 2**24
_JOBS_AT_ONCE = 32
_SIDE_FOR_DIGESTS = 64
_DARK = 1 / 32  # of the way from black to white


@dataclass
class _Decoded:
    images: scratch.AnyArray | None
    ranges: dict[int, pixels.Range] = field(default_factory=dict)  # of those with over 8 bits
    problems: dict[int, str] = field(default_factory=dict)


def _check_takes_images(inputs: InputFormat, path: Picture) -> None:
    if inputs.is_joined:
        raise UserError(inputs.needs_its_table(f"{path} is an image"))
    if inputs.dtype is not None:
        raise UserError(
            f"{path} is an image file, and the model was trained on tensors. Give it tensors that "
            "are prepared as those were."
        )
    if len(inputs.shape) != 3 or inputs.shape[0] not in (1, 3):
        raise UserError(f"{path} is an image, and the model takes inputs of {inputs.shape}.")


def _workers(is_many: bool) -> Executor:
    """Threads start at once, but small images spend their time in Python, where threads queue."""
    if is_many and not multiprocessing.current_process().daemon:
        import loky

        # Unlike the standard library's, these neither fork torch nor run the user's script again.
        processes: Executor = loky.ProcessPoolExecutor(limits.THREADS)
        return processes
    return ThreadPoolExecutor(limits.THREADS)


def _decode(
    paths: Sequence[Picture], inputs: InputFormat, into: scratch.AnyArray | None, show: bool = True
) -> _Decoded:
    found = _Decoded(into)
    frame = inputs.own_framing()
    # An encoder's own framing would make each process load its library.
    is_many = len(paths) >= _FILES_FOR_PROCESSES and frame is None
    size = max(min(_BYTES_PER_JOB // math.prod(inputs.shape), 128 if is_many else 8), 1)
    starts = range(0, len(paths), size)
    decode = partial(
        pixels.decode,
        shape=inputs.shape,
        levels=inputs.levels,
        most_pixels=limits.PIXELS,
        frame=frame
        or pixels.Framing(inputs.shape[1], inputs.shape[2], inputs.crop, inputs.resample),
    )
    with warnings.catch_warnings(action="ignore"), _workers(is_many) as pool:

        def decode_some(first: int) -> list[Any]:
            """Only some jobs at a time, since their results wait in memory."""
            own = starts[first : first + _JOBS_AT_ONCE]
            return list(pool.map(decode, (paths[start : start + size] for start in own)))

        done = sharing.each(decode_some, range(0, len(starts), _JOBS_AT_ONCE))
        for start, (images, remarks) in zip(starts, chain.from_iterable(done), strict=True):
            if into is not None:
                into[start : start + len(images)] = images
            for row, remark in enumerate(remarks, start):
                if isinstance(remark, str):
                    found.problems[row] = remark
                elif remark:
                    found.ranges[row] = remark
            if show:
                progress.report("reading images", start + len(images), len(paths))
    for row, path in enumerate(paths):
        if isinstance(path, str | os.PathLike) and Path(path).suffix.lower() in formats.CAMERA_RAW:
            found.problems[row] = f"{path} is a camera's raw file. Convert it, or remove it."
    return found


def _room_for(paths: Sequence[Picture], inputs: InputFormat) -> Array:
    return np.empty((len(paths), *inputs.shape), np.uint8)


def _in_the_models_units(images: Tensor, inputs: InputFormat) -> Tensor:
    if inputs.as_bytes:
        return images
    # The model was trained on floats, whose brightest pixel need not have been white.
    white = 1 if inputs.scale <= 1 else 255 if 64 < inputs.scale <= 255 else inputs.scale
    return images * (white / 255)


def _misfits(
    paths: Sequence[Picture], found: _Decoded, levels: Sequence[float] | None
) -> Iterator[str]:
    """Sentences on the deep images that these levels do not suit."""
    if levels is None:
        if found.ranges:
            example = paths[min(found.ranges)]
            yield (
                f"The run has learned no image of over 8 bits, so each, such as {example}, "
                "is scaled by its own range."
            )
        return
    black, white = levels
    peaks = {row: (own.high - black) / (white - black) for row, own in sorted(found.ranges.items())}
    dark = [row for row, peak in peaks.items() if 0 < peak < _DARK]
    clipped = [row for row, peak in peaks.items() if peak > 1 or found.ranges[row].low < black]
    for rows, fate in [(dark, "nearly black"), (clipped, "clipped")]:
        if rows:
            yield (
                f"The run reads deep images from {black:g} (black) to {white:g} (white), which "
                f"leaves {counted(len(rows), 'image')} {fate}, such as {paths[rows[0]]}."
            )


def _read(
    paths: Sequence[Picture], inputs: InputFormat, rows: Tensor, is_query: bool = False
) -> Tensor:
    chosen = [paths[row] for row in rows.tolist()]
    images = _room_for(chosen, inputs)
    found = _decode(chosen, inputs, images, show=is_query and len(rows) > 1)
    refuse("the input", [found.problems[row] for row in sorted(found.problems)])
    if is_query and (len(rows) > 1 or len(paths) == 1):  # a single row is only probed for its size
        for sentence in _misfits(chosen, found, inputs.levels):
            warnings.warn(sentence, stacklevel=1)
    return _in_the_models_units(torch.from_numpy(images), inputs)


def held(pictures: Sequence[Picture | None], inputs: InputFormat) -> Samples:
    """They are decoded as they are needed. A missing one is white."""
    white = Image.new("RGB", (inputs.shape[2], inputs.shape[1]), "white")
    filled = scratch.Computed(len(pictures), lambda row: pictures[row] or white)
    return Samples.of(partial(_read, filled, inputs), torch.arange(len(filled)), True)


def digests(pictures: Sequence[Picture | None]) -> Array:
    """A number for each, by its pixels, so that it is the same from a file, a table or Python."""
    small = held(pictures, InputFormat.of_images(_SIDE_FOR_DIGESTS, _SIDE_FOR_DIGESTS))
    rows = (row.tobytes() for chunk in small.chunks() for row in chunk.x.numpy())
    return np.array([int.from_bytes(hashlib.blake2b(row, digest_size=6).digest()) for row in rows])


def _reader(
    paths: Sequence[Picture], found: _Decoded, first: InputFormat, inputs: InputFormat
) -> Callable[[Tensor], Tensor]:
    """``found`` was decoded in the ``first`` format, whose levels may not have been fitted yet."""
    if (images := found.images) is None:
        return partial(_read, paths, inputs)
    if found.ranges and inputs.levels != first.levels:
        deep = np.array(sorted(found.ranges))
        for block in scratch.blocks((len(deep), *inputs.shape)):
            chosen = scratch.chosen(paths, deep[block])
            _decode(chosen, inputs, again := _room_for(chosen, inputs), show=False)
            images[deep[block]] = again
    if isinstance(images, scratch.DiskArray):
        return lambda rows: _in_the_models_units(tensor_of(images, rows), inputs)
    return partial(rows_of, _in_the_models_units(torch.from_numpy(images), inputs))


def _scored(folder: Path, classes: Sequence[str]) -> folders.Listing:
    """A split such as val/images/ has its labels elsewhere."""
    listing = folders.list_classes(folder, for_training=False)
    names = labels.as_known(listing.labels.names, classes)
    if len(names) == 1 and names[0] not in classes and names[0].lower() in folders.NO_CLASSES:
        raise labels.NoLabels(f"{folder} has no labels: its one folder, {names[0]}, is no class.")
    return listing


def _for_scoring(folder: Path, classes: Sequence[str]) -> folders.Listing:
    splits = folders.for_scoring(folder) or [folders.splits(folder).get("train", folder)]
    return layouts.for_scoring(splits, partial(_scored, classes=classes))


def _for_learning(folder: Path, test: Path | None, prior: Prior) -> list[folders.Listing]:
    own = folders.splits(folder)
    if own and "train" not in own:
        raise UserError(f"{folder} has {next(iter(own.values())).name}/, and no train/CLASS/.")
    train = folders.list_classes(own.get("train", folder), for_training=True)
    if not prior.are_classes:
        folders.refuse_splits_as_classes(train.folder, train.labels.names, prior.classes)
    if not prior.inputs and (only := folders.only_class(train)):
        raise UserError(
            f"{train.folder} holds the one folder {only.name}. Give that: --data {only}"
        )
    classes = labels.known_after(train.labels, prior.classes)
    if test is not None:
        if not test.is_dir():
            raise UserError(f"--test-data must be a folder of images too, and {test} is none.")
        return [train, _for_scoring(test, classes)]
    tested = layouts.if_labelled(folders.for_scoring(folder), partial(_scored, classes=classes))
    return [train, *([tested] if tested else [])]


def _list(folder: Path, test: Path | None, prior: Prior) -> tuple[list[folders.Listing], list[str]]:
    if prior.for_scoring:
        listings = [_for_scoring(folder, prior.classes)]
    else:
        listings = _for_learning(folder, test, prior)
    used = [listing.folder for listing in listings]
    notes = [f"Not used: {entry}" for entry in folders.unused(folder, used)]
    if skipped := [path for listing in listings for path in listing.skipped]:
        notes.append(_on_skipped(skipped))
    return listings, notes


def _on_skipped(paths: Sequence[Path]) -> str:
    examples = {path.suffix.lower(): str(path) for path in reversed(paths)}  # one of each type
    return (
        f"Skipped {counted(len(paths), 'file')} (hidden, or of no known image type), such as "
        f"{listed(sorted(examples.values()))}."
    )


class Labelled(NamedTuple):
    part: Part  # whose reader is yet to be set
    paths: Sequence[Picture]
    problems: Sequence[str] = ()

    @classmethod
    def of(
        cls, name: str, paths: Sequence[Picture], y: labels.Labels | Array, *problems: str
    ) -> "Labelled":
        return cls(Part(name, lambda _: torch.clone, y), paths, problems)


def read(folder: Path, test: Path | None, settings: DataSettings, prior: Prior) -> Source:
    listings, notes = _list(folder, test, prior)
    parts = []
    for each in listings:
        y = each.labels
        if settings.target == "tags":  # each image has one
            y = tags.of_lists([[name] for name in y.names], y.codes, y.place)
        parts.append(Labelled.of(str(each.folder), each.paths, y, *each.problems))
    source = source_of(folder, parts, notes, settings, prior)
    if settings.label_column == layouts.FOLDER_NAMES:
        return replace(source, settings_read=(*source.settings_read, "label_column"))
    return source


def read_lists(data: Any, test: Any, settings: DataSettings, prior: Prior) -> Source:
    """Each is a pair of images and their labels."""
    if test is not None and not formats.holds_images(test):
        raise UserError("test must have the form of data: a list of images, and their labels.")
    parts, known = [], prior.classes
    for name, pair in [("data", data), ("test", test)]:
        if pair is not None:
            parse = parsers.for_target(settings.target, prior.are_classes, known)
            y = parse(pair[1], f"{name}: y", len(pair[0]))
            known = labels.known_after(y, known)
            parts.append(Labelled.of(name, _pictures(pair[0], name), y))
    return source_of("data", parts, [], settings, prior)


def _pictures(images: Any, name: str) -> Sequence[Picture]:
    for row, image in enumerate(images):
        if not isinstance(image, str | os.PathLike | Image.Image | pixels.Embedded):
            raise UserError(f"{name}[{row}] must be a path or a PIL image, and is {image!r:.40}.")
        if isinstance(image, Image.Image):
            pixels.load_if_tiff(image)
    return images if isinstance(images, scratch.Computed) else list(images)


def source_of(
    name: object, listings: list[Labelled], notes: list[str], settings: DataSettings, prior: Prior
) -> Source:
    side = settings.image_size
    first = (
        prior.inputs
        or (prior.for_fit and prior.for_fit.images())
        or InputFormat.of_images(side, side)
    )
    _check_takes_images(first, listings[0].paths[0])
    notes.insert(0, f"Images: resized to {' x '.join(map(str, first.shape))}")
    size = sum(len(listing.paths) for listing in listings) * math.prod(first.shape)
    is_lazy = size * (1 if first.as_bytes else 4) > settings.image_cache * 2**20
    if is_lazy:
        notes.append("The images exceed --image-cache, so they are read as they are needed.")

    def room(paths: Sequence[Picture]) -> scratch.AnyArray:
        shape = len(paths), *first.shape
        return scratch.empty(shape, np.uint8) if prior.streams else _room_for(paths, first)

    decoded = [_decode(e.paths, first, None if is_lazy else room(e.paths)) for e in listings]
    problems = [problem for listing in listings for problem in listing.problems]
    refuse(name, problems + [text for each in decoded for _, text in sorted(each.problems.items())])

    def fit(rows: Tensor) -> tuple[InputFormat, list[str]]:
        ranges = [decoded[0].ranges[row] for row in rows.tolist() if row in decoded[0].ranges]
        levels, remarks = first.levels or (pixels.levels_for(ranges) if ranges else None), []
        if ranges and levels:
            remarks.append(f"Images of over 8 bits: {levels[0]:g} is black, {levels[1]:.10g} white")
        for listing, found in zip(listings, decoded, strict=True):
            remarks += _misfits(listing.paths, found, levels)
        return replace(first, levels=levels), remarks

    train, *tested = (
        replace(
            each.part,
            reader=partial(_reader, each.paths, found, first),
            is_lazy=not isinstance(found.images, np.ndarray),
        )
        for each, found in zip(listings, decoded, strict=True)
    )
    used = ("image_size", "image_cache", "test_data")
    return Source(fit, train, tested[0] if tested else None, notes, used)


def query_of(images: Sequence[Picture], inputs: InputFormat) -> Query:
    _check_takes_images(inputs, images[0])
    own = _pictures(images, "inputs")
    samples = Samples.of(partial(_read, own, inputs, is_query=True), torch.arange(len(own)), True)
    return Query(samples, scratch.Computed(len(own), lambda row: str(own[row])))


def read_query(path: Path, inputs: InputFormat, classes: Sequence[str], are_tags: bool) -> Query:
    skipped: list[Path] = []
    paths = folders.image_files(path, skipped) if path.is_dir() else [path]
    if not paths:
        raise UserError(f"{path} holds no images, and no other data set.")
    if skipped:
        warnings.warn(_on_skipped(skipped), stacklevel=1)
    names = labels.as_known([labels.tidy(file.parent.name) for file in paths], classes)
    is_labelled = path.is_dir() and set(names) <= set(classes)
    truth: list[Any] = [[name] for name in names] if are_tags else names
    return replace(query_of(paths, inputs), labels=truth if is_labelled else None)
