"""NumPy's .npz and .npy files. Nothing in them is unpickled."""

import contextlib
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from camels_train.config.settings import DataSettings
from camels_train.data import labels, limits, npy, parsers, scratch, weights
from camels_train.data.inputs import Array, InputFormat, check_numbers, is_large, rows_of
from camels_train.data.samples import Samples
from camels_train.data.scratch import AnyArray
from camels_train.data.source import Part, Prior, Query, Source
from camels_train.errors import UserError
from camels_train.messages import listed

# An array's name is one of these, with a split before or after it, or with none. The first wins.
_STEMS = {
    "x": ("x", "features", "images", "inputs", "embeddings", "data", "arr0"),
    "y": ("y", "labels", "label", "targets", "target", "arr1"),
    "task": ("task", "tasks", "t"),
}
_SPLITS = {"train": ("train",), "test": ("test",), "val": ("val", "valid", "validation"), "": ("",)}


@contextlib.contextmanager
def _refusing_damage(path: Path, name: str) -> Iterator[None]:
    try:
        yield
    except (UserError, PermissionError):
        raise
    except Exception as error:  # zipfile, zlib and NumPy each have their own types for damage
        if "Object arrays" in str(error):
            raise UserError(
                f"{path}: {name} holds Python objects, which are never unpickled. Save it as "
                "numbers, or as text with .astype(str)."
            ) from error
        raise UserError(f"{path}: {name} is damaged, or was not saved by NumPy.") from error


def _arrays_in(
    file: IO[bytes], stack: contextlib.ExitStack, streams: bool
) -> dict[str, Callable[[], AnyArray]]:
    """What reads each, by its name."""
    is_archive = file.read(2) == b"PK"
    file.seek(0)
    if not is_archive:
        only = npy.read(file, is_a_file=True, streams=streams)
        return {"x": lambda: only}
    archive = stack.enter_context(zipfile.ZipFile(file))

    def read_member(name: str) -> AnyArray:
        with archive.open(name) as member:
            return npy.read(member, is_a_file=False, streams=streams)

    return {name.removesuffix(".npy"): partial(read_member, name) for name in archive.namelist()}


class _File:
    def __init__(
        self, path: Path, stack: contextlib.ExitStack, streams: bool, only_one_is_x: bool = False
    ) -> None:
        """If it ``streams``, large inputs stay on the disk."""
        self.path, self._streams = path, streams
        file = stack.enter_context(path.open("rb"))
        with _refusing_damage(path, "the file"):
            size = limits.unpacked_size(path) if zipfile.is_zipfile(path) else path.stat().st_size
            most = limits.STREAMED_BYTES if streams else limits.ARRAY_BYTES
            limits.check(path, size, most, "bytes of arrays")
            self._arrays = _arrays_in(file, stack, streams)
        if only_one_is_x and len(self._arrays) == 1:
            self._arrays = {"x": next(iter(self._arrays.values()))}
        self.unused = list(self._arrays)

    def name_of(self, role: str, split: str) -> str | None:
        for stem in _STEMS[role]:
            if (role, split, stem) == ("task", "", "t"):  # alone, more often a time
                continue
            wanted = {form for part in _SPLITS[split] for form in (stem + part, part + stem)}
            found = [n for n in self._arrays if re.sub(r"[\W_]", "", n.lower()) in wanted]
            if len(found) > 1:
                raise UserError(f"{self.path} has both {' and '.join(found)}. Keep one.")
            if found:
                return found[0]
        return None

    def has(self, split: str) -> bool:
        return bool(self.name_of("x", split) and self.name_of("y", split))

    def test_split(self) -> str | None:
        """Half of a split is a stray array, unless it has the most usual name."""
        if {"x_test", "y_test"} & {name.lower() for name in self._arrays}:
            return "test"
        return next(filter(self.has, ["test", "val"]), None)

    def _needed(self, role: str, split: str) -> str:
        if (name := self.name_of(role, split)) is None:
            wanted, held = "_".join(filter(None, [role, split])), listed(self._arrays) or "nothing"
            raise UserError(f"{self.path} needs an array named {wanted}. It holds: {held}.")
        return name

    def take(self, role: str, split: str) -> tuple[Array, str]:
        """The array, and what a message calls it."""
        return self.named(self._needed(role, split))

    def inputs(self, split: str) -> tuple[AnyArray, str]:
        x, name = self._read(self._needed("x", split))
        limits.check(name, x.shape[0] if x.ndim else 0, limits.ROWS, "rows", limits.IN_STAGES)
        return x if x.ndim <= 4 else np.asarray(x), name

    def named(self, name: str) -> tuple[Array, str]:
        values, shown = self._read(name)
        return np.asarray(values), shown

    def _read(self, name: str) -> tuple[AnyArray, str]:
        if name not in self.unused:
            raise UserError(f"{self.path} has no further array named {name!r}.")
        self.unused.remove(name)
        with _refusing_damage(self.path, name):
            return self._arrays[name](), f"{self.path}: {name}"

    def part(self, split: str, parse: parsers.Parser) -> tuple[Part, AnyArray]:
        x, name = self.inputs(split)
        check_numbers(np.reshape(x, (len(x), -1)) if x.ndim > 4 and x.size else x, name)
        y = parse(*self.take("y", split), len(x))
        has_tasks = self.name_of("task", split) is not None
        tasks = labels.from_array(*self.take("task", split), len(x)) if has_tasks else None
        place = f"{self.path}: {self.name_of('y', split)}"
        part = Part(
            str(self.path),
            lambda form: form.reader(x, name),
            y,
            tasks,
            is_lazy=self._streams and is_large(x),
            place=lambda row: f"{place}[{row}]",
        )
        return part, x


def read(path: Path, test: Path | None, settings: DataSettings, prior: Prior) -> Source:
    parser = partial(parsers.for_target, settings.target, prior.are_classes)
    with contextlib.ExitStack() as stack:
        file = _File(path, stack, prior.streams)
        is_whole = not file.has("train") and (file.has("") or not file.name_of("x", "train"))
        train, x = file.part("" if is_whole else "train", parser(prior.classes))
        if name := prior.for_learning and prior.for_learning.weight_column:
            train = replace(train, weights=weights.checked(*file.named(name), train.count))
        other = file if test is None else _File(test, stack, prior.streams)
        split = other.test_split()
        known = labels.known_after(train.y, prior.classes)
        tested = other.part(split or "", parser(known))[0] if split or test else None

    def fit(rows: Tensor) -> tuple[InputFormat, list[str]]:
        if prior.inputs:
            return prior.inputs, []
        if prior.for_fit:
            return InputFormat.for_a_head(x[rows[:: len(rows) // 1000 + 1].numpy()]), []
        return InputFormat.fit(rows_of(x, rows)), []

    notes = [f"Inputs: {' x '.join(map(str, x.shape[1:]))} values of the type {x.dtype}"]
    notes += [f"Not used: {listed(file.unused)}"] if file.unused else []
    return Source(fit, train, tested, notes, ("test_data", "target", "time_order", "weight_column"))


def read_query(
    path: Path, settings: DataSettings, inputs: InputFormat, classes: Sequence[str], split: str
) -> Query:
    with contextlib.ExitStack() as stack:
        file = _File(path, stack, streams=True, only_one_is_x=True)
        split = next((s for s in ("", split, "test", "val", "train") if file.name_of("x", s)), "")
        key, (x, name) = file.name_of("x", split), file.inputs(split)
        read = inputs.reader(x, name)
        truth: list[Any] | Array | None = None
        if file.has(split):
            y = *file.take("y", split), len(x)
            if inputs.target or settings.target == "regression":
                truth = labels.amounts(*y)
            else:
                found = parsers.for_target(settings.target, True, classes)(*y)
                assert isinstance(found, labels.Labels)
                truth = found.renamed(labels.as_known(found.names, classes)).of_each_sample()
    samples = Samples.of(read, torch.arange(len(x)), inputs.is_lazy or is_large(x))
    return Query(samples, scratch.Computed(len(x), lambda row: f"{key}[{row}]"), truth)
