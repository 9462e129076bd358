"""Which ground the new surface covers, and its edge."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import whitecap as package
from support.tools import noise_photo
from whitecap.recipes import load_recipe
from whitecap.runtime.repaint.region import covered_part

RUGD = package.read_classes("rugd")
SURFACE = load_recipe("snow").surface
SKY, GRASS, GRAVEL, SNOW = 7, 3, 11, 25
FIELD = np.full((192, 256), GRASS, np.uint8)
FIELD[:64], FIELD[64:, 128:] = SKY, GRAVEL


def repainted(bundle, count=1, **surface):
    dataset = package.Dataset([package.Source("a", FIELD, noise_photo(FIELD.shape))], RUGD)
    return list(package.run(bundle, dataset, steps=1, filter=False, count=count, recipe={"surface": surface}))


def test_a_recipe_names_the_classes_to_cover(snow_bundle):
    for sample in repainted(snow_bundle, count=4, covers=["Gravel", "mulch"]):
        assert np.unique(FIELD[sample.mask == SNOW]).tolist() == [GRAVEL]
    (sample,) = repainted(snow_bundle, covers=["mulch"])
    assert sample.reason == "skipped: less than 5% of the photo is ground to cover"


@pytest.mark.parametrize(("name", "fault"), [("gravle", "Did you mean 'gravel'"), ("tree", "no other ground class")])
def test_only_ground_can_be_covered(snow_bundle, name, fault):
    with pytest.raises(package.WhitecapError, match=fault):
        repainted(snow_bundle, covers=[name])


def test_between_patches_the_ground_keeps_its_pixels_and_its_label(snow_bundle):
    (sample,) = repainted(snow_bundle, covers=["grass", "gravel"], patchiness=0.5, rough_edge=0)
    bare = sample.mask == FIELD
    assert bare[64:].mean() == pytest.approx(0.5, abs=0.03)
    assert ndimage.label(sample.mask == SNOW)[1] > 2
    assert np.array_equal(sample.image[bare], noise_photo(FIELD.shape)[bare])


def test_the_edge_is_not_the_annotators_straight_line():
    ground = np.arange(600)[:, None].repeat(800, axis=1) >= 200
    covered = covered_part(ground, SURFACE, np.random.default_rng(0))
    edge = covered.argmax(axis=0)
    assert edge.std() > 2
    assert np.bincount(edge).max() < 0.25 * 800
    assert covered[230:].all()


@given(st.integers(0, 2**32), st.integers(1, 900), st.integers(1, 600), st.floats(0, 0.9), st.floats(0, 0.1))
def test_the_cover_never_leaves_the_ground(seed, width, height, patchiness, rough_edge):
    rng = np.random.default_rng(seed)
    ground = (rng.random((6, 6)) < 0.6)[np.arange(height) * 6 // height][:, np.arange(width) * 6 // width]
    covered = covered_part(ground, SURFACE.model_copy(update={"patchiness": patchiness, "rough_edge": rough_edge}), rng)
    assert covered.shape == ground.shape
    assert not (covered & ~ground).any()
