"""Samples at the photo's size: real obstacles, the bank, grain, and what cannot be seen."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

import whitecap as package
from support.tools import MARINE_CLASSES, read, records, refusal, save, whitecap, write
from whitecap.arrays import Size
from whitecap.bundle.palette import ADE20K
from whitecap.datasets.instances import instances_in
from whitecap.imaging.letterbox import Letterbox
from whitecap.progress import silent
from whitecap.recipes import load_recipe
from whitecap.runtime.generate import pipeline
from whitecap.runtime.generate.bank import collect_bank
from whitecap.runtime.generate.full_size import FullSizeComposite
from whitecap.runtime.generate.lighting import Look
from whitecap.runtime.generate.placement import place_objects
from whitecap.runtime.generate.seascape import Seascape
from whitecap.runtime.generate.water_patches import paste_water

LARS = package.read_classes("lars").ready()
MARINE = load_recipe("marine")
OBSTACLE, WATER, SKY, IGNORE = 0, 1, 2, 255
BUOY, BOAT, SHORE = np.s_[250:262, 400:412], np.s_[220:250, 150:230], np.s_[100:150, :260]
REAL = {"real_obstacles": 1, "photo_water": 0, "placed_objects": 0, "water_patches": 0}


def photo_of(mask, seed=0):
    """Red obstacles on rippled water."""
    colours = np.zeros((256, 3))
    colours[:3] = (190, 40, 30), (50, 90, 120), (190, 210, 230)
    ripples = np.random.default_rng(seed).normal(0, 5, mask.shape) * (mask != SKY)
    return (colours[mask] + ripples[..., None]).clip(0, 255).astype(np.uint8)


def harbour(width=640, height=360):
    mask = np.full((360, 640), WATER, np.uint8)
    mask[:150] = SKY
    mask[BUOY] = mask[BOAT] = mask[SHORE] = OBSTACLE
    return np.array(Image.fromarray(mask).resize((width, height), Image.Resampling.NEAREST))


def dataset_of(*masks, splits=None):
    splits = splits or [None] * len(masks)
    sources = [package.Source(str(i), mask, photo_of(mask, i), splits[i]) for i, mask in enumerate(masks)]
    return package.Dataset(sources, LARS)


@pytest.fixture
def make(marine_bundle, monkeypatch):
    """Samples of a generator that draws one flat colour for the sky and one for the water."""

    def make(dataset, sky=(200, 200, 200), water=(90, 100, 100), composite=REAL, **options):
        def decode(networks, latent, small):
            is_sky = (conditions[-1] == ADE20K["sky"]).all(axis=2)
            return np.where(is_sky, *np.float32([sky, water])[..., None, None]) / 127.5 - 1

        def paint(*given):
            conditions.append((painted := paint_condition(*given))[0])
            return painted

        conditions = []
        monkeypatch.setattr(pipeline, "decode", decode)
        monkeypatch.setattr(pipeline, "paint_condition", paint)
        options = {"size": "128x64", "weather": "clear", "recipe": {"composite": composite}} | options
        return list(package.run(marine_bundle, dataset, steps=1, filter=False, latency="1h", **options))

    paint_condition = pipeline.paint_condition
    return make


def contrast(image, box, beside=60):
    rows, columns = box
    return np.abs(image[box].mean((0, 1)) - image[rows, columns.stop + beside :][:, :20].mean((0, 1))).max()


def test_a_sample_has_its_sources_size_and_label_and_the_summary_says_so(marine_bundle, tmp_path):
    for name, mask in {"a": harbour(), "b": harbour(1001, 563), "c": harbour(1001, 563)}.items():
        save(tmp_path / f"data/masks/{name}.png", mask)
        save(tmp_path / f"data/images/{name}.png", photo_of(mask))
    write(tmp_path / "data/classes.csv", MARINE_CLASSES)
    recipe = write(tmp_path / "r.toml", "composite = {real_obstacles = 1, placed_objects = 0, water_patches = 0}")
    options = "--size", "128x64", "--steps", 1, "--no-filter", "--recipe", recipe
    printed = whitecap("run", marine_bundle, tmp_path / "data", "-o", tmp_path / "out", *options)
    assert "Made 3 samples at 1001x563 (2) and 640x360 (1) in" in printed
    for record in records(tmp_path / "out"):
        source = read(tmp_path / "data" / record["source"])
        assert np.array_equal(read(tmp_path / "out" / record["mask"]), source)
        assert read(tmp_path / "out" / record["image"]).shape == (*source.shape, 3)


@pytest.mark.parametrize(("width", "height"), [(2400, 300), (300, 600), (640, 360)])
def test_a_panorama_or_a_portrait_is_not_squashed(make, width, height):
    mask = np.full((height, width), WATER, np.uint8)
    mask[: height // 4] = SKY
    mask[height // 2 - 70 : height // 2 + 70, width // 2 - 70 : width // 2 + 70] = OBSTACLE
    (sample,) = make(
        dataset_of(mask),
        size="512x384",
        recipe={"composite": REAL | {"real_obstacles": 0}, "condition": {"small_object_width": 0}},
    )
    rows, columns = np.nonzero(np.isin(sample.condition[..., 0], [ADE20K["boat"][0], ADE20K["ship"][0]]))
    assert abs(np.ptp(rows) - np.ptp(columns)) <= 1
    assert sample.image.shape == (height, width, 3)


def test_masks_alone_keep_the_models_size_unless_that_would_squash_them(make):
    sources = [package.Source("usual", harbour()), package.Source("panorama", harbour(2560, 360))]
    sizes = {one.source: Size.of(one.image) for one in make(package.Dataset(sources, LARS))}
    assert sizes == {"usual": (128, 64), "panorama": (128, 18)}


def test_a_size_that_build_added_is_used_and_a_folder_keeps_to_its_own(bundle_copy, tmp_path):
    def worked_at(out, count):
        made = package.run(
            bundle_copy, dataset_of(harbour(900, 300)), tmp_path / out, count=count, steps=1, filter=False
        )
        return [Size.of(sample.condition) for sample in made]

    assert worked_at("before", 1) == [(128, 64)]
    whitecap("build", bundle_copy, "--engine", "cpu", "--size", "192x64")
    assert worked_at("after", 1) == [(192, 64)]
    assert worked_at("before", 2) == [(128, 64)]


def test_enlarged_water_is_as_sharp_as_the_photos_and_has_the_generated_colour(make):
    dataset = dataset_of(harbour())
    (sample,) = make(dataset)
    water = np.s_[300:, 450:]
    assert sample.image[water].mean((0, 1)) == pytest.approx([90, 100, 100], abs=2)
    made, real = (np.diff(image[water].astype(int), axis=1).std() for image in (sample.image, dataset.sources[0].photo))
    assert 0.9 < made / real < 1.3


def test_the_photos_own_water_is_mixed_in_by_the_recipes_share(make):
    def blueness(share):
        made = make(
            dataset_of(harbour()),
            sky=(190, 210, 230),
            water=(80, 80, 50),
            composite=REAL | {"photo_water": share},
            count=12,
        )
        return np.array([np.diff(sample.image[300:, 450:, ::2].astype(int)).mean() for sample in made])

    generated, mixed, real = blueness(0), blueness(0.5), blueness(1)
    assert (generated.max() < -25, real.min() > 50) == (True, True)
    assert np.ptp(mixed) > 50
    assert mixed.mean() == pytest.approx((generated.mean() + real.mean()) / 2, abs=15)


def test_obstacles_take_the_scenes_light_and_haze_grows_towards_the_horizon(make):
    mask = harbour()
    far, near = np.s_[156:166, 480:490], np.s_[335:345, 480:490]
    mask[far] = mask[near] = OBSTACLE
    (day,) = make(dataset_of(mask))
    (night,) = make(dataset_of(mask), sky=(35, 40, 70), water=(15, 22, 35))
    (fog,) = make(dataset_of(mask), weather="fog")
    (drawn_fog,) = make(dataset_of(mask), sky=(205, 205, 205), water=(195, 195, 195))
    for box in (SHORE, BOAT, BUOY):
        assert night.image[box].mean() < 0.5 * day.image[box].mean()
    assert contrast(fog.image, far) < 0.8 * contrast(fog.image, near) < 0.8 * contrast(day.image, near)
    assert drawn_fog.image[SHORE].mean() > day.image[SHORE].mean() + 30


def test_real_obstacles_are_not_in_the_condition_or_the_prompt_and_the_share_is_the_recipes(make):
    made = make(dataset_of(harbour()), composite=REAL | {"real_obstacles": 0.5}, count=40)
    real = [sample for sample in made if sample.details["objects"]["drawn"] == 0]
    assert 12 <= len(real) <= 28
    for sample in made:
        colours = len(np.unique(sample.condition.reshape(-1, 3), axis=0))
        assert (colours, len(sample.details["styles"])) == (
            (2, 3) if sample.details["objects"]["drawn"] == 0 else (3, 4)
        )
        assert sample.image[BUOY][..., 0].mean() > sample.image[BUOY][..., 2].mean() + 60


def test_a_label_on_bare_water_and_an_object_that_fog_hides_are_ignore(make):
    mask, photo = harbour(), photo_of(harbour())
    phantom, faint = np.s_[300:320, 500:530], np.s_[152:160, 500:520]
    mask[phantom] = mask[faint] = OBSTACLE
    photo[faint] = np.clip(photo[faint] + np.array([9, -4, -4]), 0, 255)
    dataset = package.Dataset([package.Source("a", mask, photo)], LARS)
    (clear,) = make(dataset)
    in_fog = make(dataset, count=6, weather="fog", recipe={"composite": REAL, "weathers": {"fog": {"haze": 0.95}}})
    foggy = max(in_fog, key=lambda sample: sample.image[SHORE].mean())
    assert [np.unique(clear.mask[box]).tolist() for box in (phantom, faint, BUOY)] == [[IGNORE], [OBSTACLE], [OBSTACLE]]
    assert [np.unique(foggy.mask[box]).tolist() for box in (phantom, faint, BUOY)] == [[IGNORE], [IGNORE], [OBSTACLE]]
    assert foggy.details["objects"]["ignored"] == 2


@given(st.integers(0, 2**32), st.integers(1, 400), st.integers(1, 300), st.booleans(), st.floats(0, 0.95))
def test_no_obstacle_pixel_is_labelled_anything_else_and_nothing_else_changes_unrecorded(
    seed, width, height, is_real, haze
):
    rng = np.random.default_rng(seed)
    mask = harbour(width, height)
    for class_id in rng.choice([OBSTACLE, OBSTACLE, IGNORE, SKY], rng.integers(12)):
        mask[rng.integers(height) :, rng.integers(width) :][: rng.integers(1, 40), : rng.integers(1, 60)] = class_id
    source = package.Source("a", mask, photo_of(mask, seed))
    seascape = Seascape(mask, instances_in(source, mask, LARS), LARS, MARINE.waters)
    bank = collect_bank(dataset_of(harbour(), harbour(320, 180)), LARS, MARINE.waters, silent)
    photo, placed = place_objects(source.photo, seascape, bank, 6, rng)
    size = Letterbox.fitting(Size(width, height), Size(128, 64)).inner
    composite = FullSizeComposite(photo, seascape, placed, is_real, size, 1 / 16, Look(haze, rng.random()), rng)
    assume(composite.drawn.mean() >= 0.1)  # a run skips the others
    image, label, drawn, details = composite.compose(rng.integers(256, size=(*size[::-1], 3), dtype=np.uint8))

    assert image.shape == (height, width, 3)
    assert np.isin(label[mask == OBSTACLE], (OBSTACLE, IGNORE)).all()
    assert (label[mask == IGNORE] == IGNORE).all()
    assert np.array_equal(photo[~seascape.open], source.photo[~seascape.open])
    assert not (is_real and drawn[mask == OBSTACLE].any())
    recorded = np.zeros_like(drawn)
    for one, record in zip(placed, details["placed"], strict=True):
        left, top, right, bottom = record["box"]
        recorded[top:bottom, left:right] = True
        assert not drawn[bottom : 2 * bottom - top, left:right].any()  # the check leaves its reflection alone
        assert np.isin(label[one.part.box][one.part.own], (OBSTACLE, IGNORE)).all()
    assert np.array_equal(label[seascape.open & ~recorded], mask[seascape.open & ~recorded])


def test_placed_objects_stand_on_open_water_are_sized_by_distance_and_have_a_reflection(make):
    only_buoy = np.where(np.arange(360)[:, None].repeat(640, 1) < 150, SKY, WATER).astype(np.uint8)
    empty = only_buoy.copy()
    only_buoy[270:310, 300:330] = OBSTACLE  # 30 wide, at 160 below the horizon
    made = make(dataset_of(only_buoy, empty), composite=REAL | {"placed_objects": 3}, count=6)
    placed = [(sample, one) for sample in made if sample.source == "1" for one in sample.details["placed"]]
    assert len(placed) > 10
    for sample, one in placed:
        left, top, right, bottom = one["box"]
        redness = sample.image[..., 0].astype(int) - sample.image[..., 2]
        assert (one["class"], one["from"]) == ("obstacle", "0")
        assert right - left == pytest.approx(30 * (bottom - 150) / 160, abs=2)
        assert (sample.mask[top:bottom, left:right] == OBSTACLE).mean() > 0.9
        assert redness[top:bottom, left:right].mean() > 60
        assert redness[bottom + 1 : bottom + 4, left:right].mean() > 5


def test_water_is_pasted_only_on_water_in_its_colour_and_changes_no_label(make):
    (plain,), (patched,) = (make(dataset_of(harbour()), composite=REAL | {"water_patches": n}) for n in (0, 30))
    change = patched.image.astype(int) - plain.image
    patches, count = ndimage.label(ndimage.binary_dilation(change.any(axis=2)))
    assert count > 10
    assert np.array_equal(patched.mask, plain.mask)
    assert (plain.mask[change.any(axis=2)] == WATER).all()
    assert np.abs(ndimage.mean(change[..., 1], patches, range(1, count + 1))).max() < 10


def test_no_smooth_patch_is_pasted_on_rough_water_and_no_rough_one_on_smooth_water():
    image = np.full((360, 640, 3), 90, np.uint8)
    image[::2, 320:] = 150
    patched = paste_water(image, np.ones((360, 640), bool), 100, np.random.default_rng(0))
    assert (patched != image)[:, 350:].any()
    assert (patched[:, 350:, 0].astype(int) == 120).mean() < 0.001
    assert np.abs(patched[:, :290].astype(int) - 90).max() < 12


def test_a_placed_object_is_no_sharper_than_its_new_photo():
    mask, striped = harbour(), photo_of(harbour())
    striped[BOAT][:, np.arange(80) % 6 < 3] = 250
    dataset = package.Dataset([package.Source("a", mask, striped)], LARS)
    objects = collect_bank(dataset, LARS, MARINE.waters, silent)[:1]
    steps = []
    for photo in (photo_of(mask), ndimage.gaussian_filter(photo_of(mask), (2, 2, 0))):
        seascape = Seascape(mask, [], LARS, MARINE.waters)
        pasted, placed = place_objects(photo, seascape, objects, 9, np.random.default_rng(0))
        insides = [pasted[one.part.box][2:-2, 3:-3, 1].astype(int) for one in placed]
        steps.append(np.concatenate([np.abs(np.diff(inside)).ravel() for inside in insides]).mean())
    assert steps[1] < 0.8 * steps[0]


def test_the_bank_has_only_whole_free_objects_of_the_training_split():
    cut = harbour()
    cut[300:330, 620:] = cut[130:170, 240:300] = OBSTACLE  # at the picture's side, and at the shore
    bank = collect_bank(
        dataset_of(cut, harbour(), harbour(), splits=["train", "val", "test"]), LARS, MARINE.waters, silent
    )
    assert sorted((one.origin["from"], one.picture.size) for one in bank) == [("0", (12, 12)), ("0", (80, 30))]


@pytest.fixture
def lars_with_instances(tmp_path):
    """A boat that touches the shore, and a swimmer."""
    mask, panoptic = harbour(), np.zeros((360, 640, 3), np.uint8)
    boat, swimmer = np.s_[130:200, 230:330], np.s_[280:340, 500:560]
    mask[boat] = mask[swimmer] = OBSTACLE
    panoptic[..., 0] = np.uint8([1, 3, 5])[mask]
    panoptic[boat], panoptic[swimmer] = (11, 0, 1), (15, 1, 2)
    save(tmp_path / "train/semantic_masks/a.png", mask)
    save(tmp_path / "train/panoptic_masks/a.png", panoptic)
    save(tmp_path / "train/images/a.png", photo_of(mask))
    return tmp_path


def test_lars_instances_are_cut_out_and_named(make, lars_with_instances):
    dataset = package.Dataset.open(lars_with_instances)
    assert (100, 70) in [one.picture.size for one in collect_bank(dataset, LARS, MARINE.waters, silent)]
    (sample,) = make(dataset, composite=REAL | {"real_obstacles": 0}, size="512x384")
    assert {"boat", "swimmer"} <= {style.split()[-1] for style in sample.details["styles"]}
    assert tuple(sample.condition[48 + 140, 230]) == ADE20K["boat"]
    assert tuple(sample.condition[48 + 250, 424]) == ADE20K["person"]


def test_instance_labels_of_another_size_fail_their_sample(marine_bundle, lars_with_instances, tmp_path_factory):
    save(lars_with_instances / "train/panoptic_masks/a.png", np.zeros((36, 64, 3), np.uint8))
    options = "-o", tmp_path_factory.mktemp("out"), "--size", "128x64", "--steps", 1, "--no-filter"
    assert "a.png is 64x36, but its semantic mask is 640x360" in refusal(
        "run", marine_bundle, lars_with_instances, *options
    )


def test_cocos_instances_that_touch_are_told_apart(tmp_path):
    def shape(category, left, top, right, bottom):
        return {
            "image_id": 1,
            "category_id": category,
            "segmentation": [[left, top, right, top, right, bottom, left, bottom]],
        }

    shapes = [shape(1, 0, 0, 100, 60), shape(2, 10, 20, 50, 40), shape(2, 40, 30, 60, 45)]
    categories = [{"id": 1, "name": "water"}, {"id": 2, "name": "boat"}]
    images = [{"id": 1, "file_name": "a.png", "width": 100, "height": 60}]
    write(tmp_path / "instances.json", json.dumps({"images": images, "annotations": shapes, "categories": categories}))
    dataset = package.Dataset.open(tmp_path)
    (source,) = dataset.sources
    instances = instances_in(source, dataset.read_mask(source), dataset.ready_classes())
    assert [(one.class_id, one.part.own.sum()) for one in instances] == [(2, 20 * 15), (2, 40 * 20 - 10 * 10)]


def test_a_mask_of_nothing_but_specks_is_skipped(make):
    mask = np.full((360, 640), IGNORE, np.uint8)
    mask[:, ::3] = OBSTACLE
    assert [sample.details.get("skipped") for sample in make(dataset_of(mask))] == [True]


def test_the_own_hull_is_the_photos_and_its_label_stays(make):
    dataset = dataset_of(harbour())
    dataset.sources[0].mask[330:, 200:400] = 3
    (sample,) = make(replace(dataset, classes=LARS.plus("own hull", "keep", 3)), sky=(30, 30, 60), water=(10, 15, 30))
    assert np.array_equal(sample.image[sample.mask == 3], dataset.sources[0].photo[330:, 200:400].reshape(-1, 3))


def test_real_obstacles_keep_their_label_on_lars(starter_bundle, data):
    dataset = package.Dataset.open(data / "lars/val")
    kept = []
    for sample in package.run(starter_bundle, dataset, plan="small-4", shard="1/3", filter=False):
        mask = dataset.read_mask(next(source for source in dataset.sources if source.name == sample.source))
        parts, count = ndimage.label(mask == OBSTACLE, np.ones((3, 3)))
        areas = np.bincount(parts.ravel())[1:]
        kept += (np.bincount(parts[sample.mask == OBSTACLE], minlength=count + 1)[1:] / areas)[areas >= 25].tolist()
    assert len(kept) > 30
    assert np.mean(np.array(kept) == 1) >= 0.95
