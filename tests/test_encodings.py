"""A mask's or a photo's pixels, however the file stores them."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from support.tools import MARINE_CLASSES, noise_photo, read_mask, read_photo, refusal, save, seascape, whitecap, write
from tests.made_up import COLOURS, ENCODINGS, paletted
from whitecap import Dataset, Source, WhitecapError
from whitecap.datasets.classes import ClassTable, LabelClass

TABLE = ClassTable(
    tuple(LabelClass(i, n, tuple(COLOURS[i].tolist())) for i, n in enumerate(["boat", "water", "sky"]))
).ready()
WATER = (seascape() == 1).astype(np.uint8)
BLACK, WHITE = (0, 0, 0), (255, 255, 255)


def masks_of(folder, table, *files):
    write(folder / "classes.csv", table)
    for index, file in enumerate(files):
        save(folder / f"masks/{index}.png", file)
    dataset = Dataset.open(folder)
    return [dataset.read_mask(source) for source in dataset.sources]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_gives_the_same_ids(tmp_path, encoding):
    path = save(tmp_path / "x.png", ENCODINGS[encoding](seascape()))
    assert np.array_equal(read_mask(Source("x", path), TABLE), seascape())


@pytest.mark.parametrize("resample", [Image.Resampling.BILINEAR, Image.Resampling.LANCZOS])
def test_blended_edges_are_ignored_and_the_rest_is_right(resample):
    blended = np.asarray(Image.fromarray(COLOURS[seascape(200, 100)]).resize((128, 64), resample))
    ids = read_mask(Source("x", blended), TABLE)
    assert 0 < (ids == 255).mean() < 0.2
    assert np.array_equal(COLOURS[ids[ids != 255]], blended[ids != 255])


@pytest.mark.parametrize(("colour", "rows"), [((255, 255, 0), 1), ((0, 128, 255), 3)])
def test_a_small_object_in_an_unknown_colour_is_no_blended_edge(colour, rows):
    mask = COLOURS[seascape()]
    mask[60 : 60 + rows, 5:10] = colour
    with pytest.raises(WhitecapError, match=f"#{bytes(colour).hex()}"):
        read_mask(Source("x", mask), TABLE)


def test_a_colour_that_two_classes_share_is_refused():
    table = ClassTable((*TABLE, LabelClass(9, "hedge", (255, 0, 0), "vegetation")))
    with pytest.raises(WhitecapError, match="both 'boat' and 'hedge'"):
        read_mask(Source("x", COLOURS[seascape()]), table)


@pytest.mark.parametrize("mask_is_upright", [True, False])
def test_exif_turns_the_photo_and_its_mask_alike(tmp_path, mask_is_upright):
    exif, photo = Image.Exif(), noise_photo((64, 128))
    exif[ExifTags.Base.Orientation] = 6
    mask = seascape() if mask_is_upright else np.rot90(seascape()).copy()
    source = Source("x", save(tmp_path / "m.png", mask), save(tmp_path / "p.png", np.rot90(photo).copy(), exif=exif))
    assert np.array_equal(read_photo(source), photo)
    assert np.array_equal(read_mask(source, TABLE), seascape())


def test_a_turn_that_the_size_cannot_settle_is_refused(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    with pytest.raises(WhitecapError, match="EXIF"):
        read_mask(Source("x", seascape(), save(tmp_path / "p.jpg", noise_photo((64, 128)), exif=exif)), TABLE)


@pytest.mark.parametrize(
    "photo", [np.full((4, 4), 90, np.uint8), np.full((4, 4), 90 * 257, np.uint16), np.full((4, 4, 4), 90, np.uint8)]
)
def test_grey_deep_and_rgba_photos(tmp_path, photo):
    assert np.array_equal(read_photo(Source("x", photo, save(tmp_path / "p.png", photo))), np.full((4, 4, 3), 90))


@pytest.mark.parametrize("table", ["id,name\n0,land\n1,water", "id,name\n0,land\n1,water\n255,ignore"])
@pytest.mark.parametrize("file", [paletted(WATER, [BLACK, WHITE]), Image.fromarray(WATER > 0)])
def test_black_and_white_is_read_by_its_indices(tmp_path, table, file):
    assert np.array_equal(masks_of(tmp_path, table, file), [WATER])
    assert "Encoding: palette indices" in whitecap("inspect", tmp_path)


def test_a_frame_of_grey_entries_is_read_like_the_others(tmp_path):
    palette = [BLACK, WHITE, (0, 0, 200)]
    files = paletted(WATER, palette), paletted(seascape(), palette)
    assert np.array_equal(masks_of(tmp_path, MARINE_CLASSES + "255,ignore", *files), [WATER, seascape()])


def test_a_palettes_padding_is_not_its_black_class(tmp_path):
    ids = np.where(seascape() == 2, 255, seascape())
    table = "id,name,colour\n0,boat,#000000\n1,water,#0000ff\n255,ignore,"
    assert np.array_equal(masks_of(tmp_path, table, paletted(ids, [BLACK, (0, 0, 255), *[BLACK] * 254])), [ids])


@pytest.mark.parametrize(
    ("table", "files", "fault"),
    [
        ("id,name\n0,land\n1,water\n255,boat", [paletted(WATER, [BLACK, WHITE])], "could hold"),
        ("id,name,colour\n0,land,#000000\n1,water,#ffffff\n255,void,#ff0000", [WATER * 255], "could hold"),
        (MARINE_CLASSES, [paletted(seascape(), COLOURS), paletted(2 - seascape(), COLOURS[::-1])], "another palette"),
        (MARINE_CLASSES, [paletted(WATER, COLOURS[:2]), paletted(WATER, COLOURS[::2])], "another palette"),
        (MARINE_CLASSES, [seascape(), seascape(), COLOURS[seascape()]], "unlike the dataset's other masks"),
        (MARINE_CLASSES, [np.dstack([0 * WATER] * 3 + [255 * WATER])], "alpha channel"),
        (MARINE_CLASSES, [np.dstack([0 * WATER, seascape()])], "alpha channel"),
        (MARINE_CLASSES, [np.dstack([noise_photo(WATER.shape), seascape()])], "alpha channel"),
        (MARINE_CLASSES, [WATER * np.uint16(65535)], "ids run from 0 to 255"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, table, files, fault):
    with pytest.raises(WhitecapError, match=fault):
        masks_of(tmp_path, table, *files)


def test_transparent_pixels_have_no_class():
    alpha = np.where(np.arange(128) < 9, np.uint8(0), np.uint8(255))[None].repeat(64, axis=0)
    found = read_mask(Source("x", np.dstack([COLOURS[seascape()], alpha])), TABLE)
    assert np.array_equal(found, np.where(alpha, seascape(), 255))


@pytest.mark.parametrize("colours", [np.uint8([0, 255]), COLOURS[:2] // 2 + 7])
@pytest.mark.parametrize("table", [None, "id,name\n0,land\n255,water"])
def test_a_mask_that_was_once_a_jpeg_is_named(tmp_path, colours, table):
    y, x = np.mgrid[:96, :128]
    Image.fromarray(colours[(y > 30 + x // 3).astype(int)]).save(jpeg := io.BytesIO(), "JPEG")
    save(tmp_path / "masks/a.png", Image.open(jpeg))
    if table:
        write(tmp_path / "classes.csv", table)
    assert "once a JPEG" in refusal("inspect", tmp_path)


def test_a_lossy_webp_mask_is_refused(tmp_path):
    save(tmp_path / "masks/a.webp", seascape())
    assert "lossy" in refusal("inspect", tmp_path)


def deep_png(path, pixels):
    """16-bit RGB, which Pillow cannot write."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b""))
    return path


def deep_tiff(path, pixels, compressed=False):
    data = pixels.astype("<u2").tobytes()
    data = zlib.compress(data) if compressed else data
    height, width = pixels.shape[:2]
    tags = {256: width, 257: height, 258: 16, 259: 8 if compressed else 1, 262: 2, 273: 8, 277: 3, 278: height}
    entries = [struct.pack("<HHII", tag, 4, 1, value) for tag, value in (tags | {279: len(data)}).items()]
    directory = struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory)
    return path


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
@pytest.mark.parametrize(
    "store",
    [
        lambda folder, name, pixels: save(folder / f"{name}.png", pixels[..., 0]),
        lambda folder, name, pixels: deep_png(folder / f"{name}.png", pixels),
        lambda folder, name, pixels: deep_tiff(folder / f"{name}.tif", pixels),
        lambda folder, name, pixels: deep_tiff(folder / f"{name}.tif", pixels, compressed=True),
    ],
    ids=["grey", "png", "tiff", "compressed tiff"],
)
def test_a_cameras_bits_fill_the_range_and_a_dark_frame_stays_dark(tmp_path, bits, store):
    photos = {"day": noise_photo((64, 128)), "night": noise_photo((64, 128)) // 16}
    sources = [Source(n, seascape(), store(tmp_path, n, np.uint16(one) << bits - 8)) for n, one in photos.items()]
    for source in sources:
        assert np.array_equal(Dataset(sources, TABLE).read_photo(source)[..., 0], photos[source.name][..., 0])


def test_ids_in_16_bit_colour_are_not_lost(tmp_path):
    path = deep_png(tmp_path / "x.png", np.dstack([seascape()] * 3))
    assert np.array_equal(read_mask(Source("x", path), TABLE), seascape())


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_inspect_reports_a_cut_photo(tmp_path, suffix):
    for name in "ab":
        save(tmp_path / f"masks/{name}.png", seascape())
        photo = save(tmp_path / f"images/{name}{suffix}", noise_photo((64, 128)))
    photo.write_bytes(photo.read_bytes()[:-900])
    assert "1 sources cannot be read" in refusal("inspect", tmp_path)
