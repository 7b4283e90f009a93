"""Images: in folders named after their classes, in lists, or as the one input of a table."""

import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from camels_train import pixels
from camels_train.config.settings import DataSettings
from camels_train.data import decoding, folders, formats, labels, layouts, parsers, scratch, tags
from camels_train.data.inputs import Array, InputFormat
from camels_train.data.samples import Samples
from camels_train.data.source import Part, Prior, Query, Source
from camels_train.errors import UserError
from camels_train.messages import counted, listed, refuse
from camels_train.pixels import Picture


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
        return scratch.empty(shape, np.uint8) if prior.streams else decoding.room_for(paths, first)

    decoded = [
        decoding.decode(e.paths, first, None if is_lazy else room(e.paths)) for e in listings
    ]
    problems = [problem for listing in listings for problem in listing.problems]
    refuse(name, problems + [text for each in decoded for _, text in sorted(each.problems.items())])

    def fit(rows: Tensor) -> tuple[InputFormat, list[str]]:
        ranges = [decoded[0].ranges[row] for row in rows.tolist() if row in decoded[0].ranges]
        levels, remarks = first.levels or (pixels.levels_for(ranges) if ranges else None), []
        if ranges and levels:
            remarks.append(f"Images of over 8 bits: {levels[0]:g} is black, {levels[1]:.10g} white")
        for listing, found in zip(listings, decoded, strict=True):
            remarks += decoding.misfits(listing.paths, found, levels)
        return replace(first, levels=levels), remarks

    train, *tested = (
        replace(
            each.part,
            reader=partial(decoding.reader, each.paths, found, first),
            is_lazy=not isinstance(found.images, np.ndarray),
        )
        for each, found in zip(listings, decoded, strict=True)
    )
    used = ("image_size", "image_cache", "test_data")
    return Source(fit, train, tested[0] if tested else None, notes, used)


def query_of(images: Sequence[Picture], inputs: InputFormat) -> Query:
    _check_takes_images(inputs, images[0])
    own = _pictures(images, "inputs")
    samples = Samples.of(
        partial(decoding.read, own, inputs, is_query=True), torch.arange(len(own)), True
    )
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
