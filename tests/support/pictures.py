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
