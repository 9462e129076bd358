"""The fast ways to resize, blur, blend and encode, against Pillow's and SciPy's."""

import io
from itertools import combinations, permutations

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageFilter
from scipy import ndimage

from whitecap.arrays import Size, strips_of
from whitecap.datasets.provenance import MARK, marked_png
from whitecap.imaging.blur import box_blurred
from whitecap.imaging.fields import Field, planes_of
from whitecap.imaging.layers import Layer, paint_layers
from whitecap.imaging.resampling import BICUBIC, BILINEAR, BOX
from whitecap.imaging.resize import resize_maps, resized_planes

FILTERS = {BILINEAR: Image.Resampling.BILINEAR, BICUBIC: Image.Resampling.BICUBIC, BOX: Image.Resampling.BOX}
SEVERAL_STRIPS = Size(700, 300)
sizes = st.builds(Size, st.integers(1, 90), st.integers(1, 90))


def specks(size):
    rng = np.random.default_rng(0)
    return rng.random((2, *size[::-1]), np.float32) * (rng.random(size[::-1]) < 0.2)


def noise(size):
    return np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)


def by_pillow(planes, size, kernel):
    return np.array([Image.fromarray(plane).resize(size, kernel) for plane in planes])


@given(sizes, sizes)
@example(Size(768, 432), Size(96, 54))
@example(Size(768, 432), Size(1920, 1080))
def test_maps_are_resized_as_pillow_does(source, target):
    found, wanted = resize_maps(specks(source), target), by_pillow(specks(source), target, Image.Resampling.BILINEAR)
    np.testing.assert_allclose(found, wanted, atol=1e-6)
    assert not found[wanted == 0].round(12).any()


@given(sizes, sizes)
def test_so_is_any_strip_of_a_field(source, target):
    rows, columns = slice(target.height // 2, target.height // 2 + 20), slice(target.width // 3, target.width)
    wanted = by_pillow(specks(source), target, Image.Resampling.BICUBIC)[:, rows, columns]
    np.testing.assert_allclose(Field(specks(source), target, rows)[rows, columns], wanted, atol=1e-6)


@pytest.mark.parametrize("kernel", FILTERS, ids=[one.name for one in FILTERS.values()])
@pytest.mark.parametrize("target", [Size(280, 120), Size(518, 392), Size(1, 1), SEVERAL_STRIPS], ids=str)
def test_and_a_photo(kernel, target):
    photo = noise(SEVERAL_STRIPS)
    wanted = by_pillow(planes_of(photo), target, FILTERS[kernel])
    np.testing.assert_allclose(resized_planes(photo, target, kernel), wanted, atol=1e-3)


def test_each_pixel_of_a_region_counts_in_just_one_cell_of_its_cover():
    for source, target in combinations(range(90, 0, -1), 2):
        covers = resize_maps(np.eye(source, dtype=bool), Size(target, source), BOX)
        assert (np.count_nonzero(covers, axis=1) == 1).all(), (source, target)


@given(sizes, st.floats(0.25, 5))
@example(SEVERAL_STRIPS, 0.6)
@example(SEVERAL_STRIPS, 2)
def test_a_photo_is_blurred_as_pillow_does(size, radius):
    wanted = np.asarray(Image.fromarray(noise(size)).filter(ImageFilter.BoxBlur(radius)))
    assert np.abs(box_blurred(noise(size), radius).astype(int) - wanted).max() <= 2
    assert box_blurred(np.full_like(noise(size), 255), radius).min() == 255


@given(sizes, st.sampled_from(["RGB", "L"]))
@example(SEVERAL_STRIPS, "RGB")
@example(SEVERAL_STRIPS, "L")
def test_pillow_reads_a_png_back_unchanged(size, mode):
    pixels = noise(size) if mode == "RGB" else noise(size)[..., 0]
    file = marked_png(pixels, "a remark")
    Image.open(io.BytesIO(file)).verify()  # its checksums
    image = Image.open(io.BytesIO(file))
    np.testing.assert_array_equal(image, pixels)
    assert dict(image.getexif()) == {ExifTags.Base.Software: MARK, ExifTags.Base.ImageDescription: "a remark"}


@given(sizes, st.floats(0, 1), st.floats(0, 1))
@example(SEVERAL_STRIPS, strips_of(SEVERAL_STRIPS)[0].stop / 300, 0.5)  # an edge between two strips
def test_layers_meet_in_a_soft_edge(size, down, across):
    corner = np.zeros(size[::-1], bool)
    corner[round(down * size.height) :, round(across * size.width) :] = True
    layers = [
        Layer(region, np.zeros((1, 2, 2), np.float32), np.full((3, 2, 2), level, np.float32))
        for region, level in ((corner, 208), (~corner, 48))
        if region.any()
    ]
    wanted = ndimage.convolve(np.where(corner, 208, 48), np.outer([1, 2, 1], [1, 2, 1]), mode="nearest") // 16
    np.testing.assert_array_equal(paint_layers(noise(size), layers, 0, np.random.default_rng(0))[..., 1], wanted)


def test_noise_has_the_deviation_that_is_asked_for_and_leaves_the_mean():
    grey = Layer(np.ones(SEVERAL_STRIPS[::-1], bool), np.zeros((1, 2, 2)), np.full((3, 2, 2), 100))
    picture = paint_layers(noise(SEVERAL_STRIPS), [grey], 10, np.random.default_rng(0))
    assert (picture.mean(), picture.std()) == pytest.approx((100, 10), abs=0.06)


def test_no_bilinear_weight_is_negative():
    """Square roots are taken of smoothed squares."""
    for source, target in permutations(range(1, 61), 2):
        assert resize_maps(np.eye(source), Size(target, source)).min() >= 0, (source, target)
