"""Image files that Pillow cannot write."""

import struct
import zlib


def save_deep_colour(values, path, exif=None):
    """A PNG of 16-bit colour, in which each channel has these values."""

    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in values)
    parts = (
        b"IHDR" + struct.pack(">2I5B", *values.shape[::-1], 16, 2, 0, 0, 0),
        *([b"eXIf" + exif.tobytes().removeprefix(b"Exif\0\0")] if exif else []),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts)))


def save_big_endian_tiff(values, path, orientation=1):
    """A compressed grey TIFF of signed integers or of floats."""
    strip = zlib.compress(values.astype(values.dtype.newbyteorder(">")).tobytes())
    height, width = values.shape
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8, 262: 1, 273: 256}
    tags |= {274: orientation, 278: height, 279: len(strip), 339: 2 + (values.dtype.kind == "f")}
    header = b"MM" + struct.pack(">HIH", 42, 8, len(tags))
    header += b"".join(struct.pack(">HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    path.write_bytes(header.ljust(tags[273], b"\0") + strip)
