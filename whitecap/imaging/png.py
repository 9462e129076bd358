"""Writes a photo as a PNG, several times as fast as Pillow does.

Pillow tries each of the format's filters on every row, and then compresses with zlib. Here every row has the same
filter, and ISA-L compresses it. The format is at https://www.w3.org/TR/png-3/.
"""

import io
import struct

import numpy as np
from isal import isal_zlib
from PIL import Image
from PIL.PngImagePlugin import putchunk

from whitecap.arrays import Photo, Size, strips_of

SIGNATURE = b"\x89PNG\r\n\x1a\n"
BIT_DEPTH = 8
TRUE_COLOUR = 2  # the colour type
SUB_FILTER = 1  # a byte is stored as its difference from the same channel of the pixel to its left
JPEG_EXIF_START = b"Exif\0\0"  # Pillow adds this, and a PNG must not have it


def png_of(photo: Photo, exif: Image.Exif) -> bytes:
    size = Size.of(photo)
    compressor = isal_zlib.compressobj(level=1)
    pieces = [compressor.compress(_filtered(photo[rows])) for rows in strips_of(size)]
    file = io.BytesIO()
    file.write(SIGNATURE)
    putchunk(file, b"IHDR", struct.pack(">IIBB3x", *size, BIT_DEPTH, TRUE_COLOUR))
    putchunk(file, b"eXIf", exif.tobytes().removeprefix(JPEG_EXIF_START))
    putchunk(file, b"IDAT", *pieces, compressor.flush())
    putchunk(file, b"IEND")
    return file.getvalue()


def _filtered(strip: Photo) -> memoryview:
    """Each row begins with the number of its filter."""
    rows = strip.reshape(len(strip), -1)
    filtered = np.empty((len(rows), 1 + rows.shape[1]), np.uint8)
    filtered[:, 0] = SUB_FILTER
    filtered[:, 1:4] = rows[:, :3]
    np.subtract(rows[:, 3:], rows[:, :-3], out=filtered[:, 4:])  # modulo 256
    return filtered.data
