"""From image files to the bytes that a model takes, on all cores."""

import hashlib
import math
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from camels_train import pixels, progress, sharing
from camels_train.data import formats, limits, scratch
from camels_train.data.inputs import Array, InputFormat, rows_of
from camels_train.data.samples import Samples, tensor_of
from camels_train.messages import counted, refuse
from camels_train.pixels import Picture

_FILES_FOR_PROCESSES, _BYTES_PER_JOB = 4096, 2**24
_JOBS_AT_ONCE = 32
_SIDE_FOR_DIGESTS = 64
_DARK = 1 / 32  # of the way from black to white


@dataclass
class Decoded:
    images: scratch.AnyArray | None
    ranges: dict[int, pixels.Range] = field(default_factory=dict)  # of those with over 8 bits
    problems: dict[int, str] = field(default_factory=dict)


def _workers(is_many: bool) -> Executor:
    """Threads start at once, but small images spend their time in Python, where threads queue."""
    if is_many and not multiprocessing.current_process().daemon:
        import loky

        # Unlike the standard library's, these neither fork torch nor run the user's script again.
        processes: Executor = loky.ProcessPoolExecutor(limits.THREADS)
        return processes
    return ThreadPoolExecutor(limits.THREADS)


def decode(
    paths: Sequence[Picture], inputs: InputFormat, into: scratch.AnyArray | None, show: bool = True
) -> Decoded:
    found = Decoded(into)
    frame = inputs.own_framing()
    # An encoder's own framing would make each process load its library.
    is_many = len(paths) >= _FILES_FOR_PROCESSES and frame is None
    size = max(min(_BYTES_PER_JOB // math.prod(inputs.shape), 128 if is_many else 8), 1)
    starts = range(0, len(paths), size)
    job = partial(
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
            return list(pool.map(job, (paths[start : start + size] for start in own)))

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


def room_for(paths: Sequence[Picture], inputs: InputFormat) -> Array:
    return np.empty((len(paths), *inputs.shape), np.uint8)


def _in_the_models_units(images: Tensor, inputs: InputFormat) -> Tensor:
    if inputs.as_bytes:
        return images
    # The model was trained on floats, whose brightest pixel need not have been white.
    white = 1 if inputs.scale <= 1 else 255 if 64 < inputs.scale <= 255 else inputs.scale
    return images * (white / 255)


def misfits(
    paths: Sequence[Picture], found: Decoded, levels: Sequence[float] | None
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


def read(
    paths: Sequence[Picture], inputs: InputFormat, rows: Tensor, is_query: bool = False
) -> Tensor:
    chosen = [paths[row] for row in rows.tolist()]
    images = room_for(chosen, inputs)
    found = decode(chosen, inputs, images, show=is_query and len(rows) > 1)
    refuse("the input", [found.problems[row] for row in sorted(found.problems)])
    if is_query and (len(rows) > 1 or len(paths) == 1):  # a single row is only probed for its size
        for sentence in misfits(chosen, found, inputs.levels):
            warnings.warn(sentence, stacklevel=1)
    return _in_the_models_units(torch.from_numpy(images), inputs)


def held(pictures: Sequence[Picture | None], inputs: InputFormat) -> Samples:
    """They are decoded as they are needed. A missing one is white."""
    white = Image.new("RGB", (inputs.shape[2], inputs.shape[1]), "white")
    filled = scratch.Computed(len(pictures), lambda row: pictures[row] or white)
    return Samples.of(partial(read, filled, inputs), torch.arange(len(filled)), True)


def digests(pictures: Sequence[Picture | None]) -> Array:
    """A number for each, by its pixels, so that it is the same from a file, a table or Python."""
    small = held(pictures, InputFormat.of_images(_SIDE_FOR_DIGESTS, _SIDE_FOR_DIGESTS))
    rows = (row.tobytes() for chunk in small.chunks() for row in chunk.x.numpy())
    return np.array([int.from_bytes(hashlib.blake2b(row, digest_size=6).digest()) for row in rows])


def reader(
    paths: Sequence[Picture], found: Decoded, first: InputFormat, inputs: InputFormat
) -> Callable[[Tensor], Tensor]:
    """``found`` was decoded in the ``first`` format, whose levels may not have been fitted yet."""
    if (images := found.images) is None:
        return partial(read, paths, inputs)
    if found.ranges and inputs.levels != first.levels:
        deep = np.array(sorted(found.ranges))
        for block in scratch.blocks((len(deep), *inputs.shape)):
            chosen = scratch.chosen(paths, deep[block])
            decode(chosen, inputs, again := room_for(chosen, inputs), show=False)
            images[deep[block]] = again
    if isinstance(images, scratch.DiskArray):
        return lambda rows: _in_the_models_units(tensor_of(images, rows), inputs)
    return partial(rows_of, _in_the_models_units(torch.from_numpy(images), inputs))
