"""NumPy's .npy format, read so that a large array stays on the disk."""

import math
import os
from typing import IO

import numpy as np
from numpy.lib import format as npy

from camels_train.data import scratch
from camels_train.data.scratch import AnyArray, DiskArray


def read(stream: IO[bytes], is_a_file: bool, streams: bool) -> AnyArray:
    """Unless it ``streams``, all is read now. A member of an .npz is copied to a file for that."""
    is_old = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
    shape, is_by_column, dtype = read_header(stream)
    size = math.prod(shape) * dtype.itemsize
    # Images of floats are judged as a whole, by their brightest pixel.
    are_rows = len(shape) == 2 and dtype.kind in "buif"
    are_images = len(shape) > 2 and dtype == np.uint8 and not is_by_column
    if not streams or size <= scratch.MOST_IN_MEMORY or not (are_rows or are_images):
        stream.seek(0)
        found: AnyArray = npy.read_array(stream, allow_pickle=False)
        return found

    if is_a_file:
        offset, file = stream.tell(), scratch.File(os.fdopen(os.dup(stream.fileno()), "rb"))
        copied = os.fstat(stream.fileno()).st_size - offset
    else:
        offset, file, copied = 0, scratch.File(), 0
        while content := stream.read(scratch.BLOCK_BYTES):
            file.write(copied, content)
            copied += len(content)
    if copied < size:
        raise EOFError
    if not is_by_column:
        return DiskArray(file, offset, shape, dtype)
    rows, columns = DiskArray.empty(shape, dtype), range(shape[1])
    by_column = [DiskArray(file, offset + n * size // shape[1], shape[:1], dtype) for n in columns]
    for block in scratch.blocks(shape):
        rows[block] = np.stack([column[block] for column in by_column], axis=1)
    return rows
