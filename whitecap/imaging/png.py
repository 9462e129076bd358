"""Writes a photo or a mask as a PNG, several times as fast as Pillow does.

Pillow tries each of the format's filters on every row, and then compresses with zlib. Here every row has the same
filter, and ISA-L compresses it. The format is at https://www.w3.org/TR/png-3/.
"""

import io
import struct

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray
from PIL import Image
from PIL.PngImagePlugin import putchunk

from whitecap.arrays import Mask, Photo, Size, strips_of

SIGNATURE = b"\x89PNG\r\n\x1a\n"
BIT_DEPTH = 8
COLOUR_TYPES = {1: 0, 3: 2}  # by the number of channels: grey, and RGB
SUB_FILTER = 1  # a byte is stored as its difference from the same channel of the pixel to its left
JPEG_EXIF_START = b"Exif\0\0"  # Pillow adds this, and a PNG must not have it


def png_of(pixels: Photo | Mask, exif: Image.Exif) -> bytes:
    size = Size.of(pixels)
    channels = pixels[0, 0].size
    rows = pixels.reshape(size.height, -1)
    compressor = isal_zlib.compressobj(level=1)
    pieces = [compressor.compress(_filtered(rows[strip], channels)) for strip in strips_of(size)]
    file = io.BytesIO()
    file.write(SIGNATURE)
    putchunk(file, b"IHDR", struct.pack(">IIBB3x", *size, BIT_DEPTH, COLOUR_TYPES[channels]))
    putchunk(file, b"eXIf", exif.tobytes().removeprefix(JPEG_EXIF_START))
    putchunk(file, b"IDAT", *pieces, compressor.flush())
    putchunk(file, b"IEND")
    return file.getvalue()


def _filtered(rows: NDArray[np.uint8], channels: int) -> memoryview:
    """Each row begins with the number of its filter."""
    filtered = np.empty((len(rows), 1 + rows.shape[1]), np.uint8)
    filtered[:, 0] = SUB_FILTER
    filtered[:, 1 : 1 + channels] = rows[:, :channels]
    np.subtract(rows[:, channels:], rows[:, :-channels], out=filtered[:, 1 + channels :])  # modulo 256
    return filtered.data
