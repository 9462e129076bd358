"""Unlabelled frames as sources: the safety rule, their layout, and which of them a run uses."""

import shutil
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image
from scipy import ndimage

import whitecap as package
from support.data import lars
from support.tools import contents, read, records, refusal, save, whitecap, write
from whitecap.arrays import Size
from whitecap.imaging.guided_filter import fit_to_guide
from whitecap.imaging.regions import dilated
from whitecap.imaging.texture import noise_like
from whitecap.recipes.schema import WATERS
from whitecap.runtime.checks.checker import Checker, CheckResult
from whitecap.runtime.checks.comparison import Prediction
from whitecap.runtime.generate.frame_painting import painted_over
from whitecap.runtime.generate.full_size import FullSizeComposite
from whitecap.runtime.generate.lighting import Look
from whitecap.runtime.generate.seascape import Seascape
from whitecap.runtime.job import frame_ranking

LARS = package.read_classes("lars").ready()
OBSTACLE, WATER, SKY, IGNORE = 0, 1, 2, 255
MAGENTA = (255, 0, 255)


def layout(width=480, height=270):
    mask = np.full((height, width), WATER, np.uint8)
    mask[: 2 * height // 5] = SKY
    mask[height // 4 : 2 * height // 5, : width // 2] = OBSTACLE
    return mask


def scene(seed, width=480, height=270):
    """Each seed has colours of its own."""
    rng = np.random.default_rng(seed)
    mask = layout(width, height)
    colours = np.array([(40, 70, 30), (50, 90, 120), (190, 200, 220)]) + rng.integers(-30, 30, (3, 3))
    ripples = ndimage.gaussian_filter(rng.normal(0, 20, mask.shape), (0.6, 2)) * (mask != SKY)
    return (colours[mask] + ripples[..., None]).clip(0, 255).astype(np.uint8)


def sample_of(frame, mask, seed, paint=painted_over):
    rng = np.random.default_rng(seed)
    seascape = Seascape(mask, [], LARS, WATERS)
    generated = np.repeat(np.uint8([[180, 180, 190], [70, 90, 100]]), [30, 42], axis=0)[:, None].repeat(128, axis=1)
    look = Look(haze=rng.choice([0, 0.5]), photo_water=1)
    composite = FullSizeComposite(paint(frame, seascape, rng), seascape, [], True, Size(128, 72), 1 / 16, look, rng)
    image, label, _, _ = composite.compose(generated)
    return image.astype(float), label


def ghost_of(planted, seed, paint=painted_over):
    """The strongest trace of the planted obstacles under a water or sky label, in levels, beyond a change of tone."""
    mask, clean = layout(), scene(seed)
    mask[85:108, 300:380] = IGNORE
    frame = clean.copy()
    for top, left, height, width, colour in planted:
        box = np.s_[top : top + height, left : left + width]
        frame[box][mask[box] != OBSTACLE] = colour
    (without, _), (image, label) = (sample_of(one, mask, seed, paint) for one in (clean, frame))
    is_open = ndimage.binary_erosion(np.isin(label, (WATER, SKY)), iterations=2, border_value=1)  # past the soft edge
    change = image - without
    traces = [0]
    for top, left, height, width, _ in planted:
        own = np.zeros_like(is_open)
        own[top : top + height, left : left + width] = True
        around = dilated(own, 30) & is_open
        if (own & is_open).any():
            traces.append(np.abs(change[own & is_open].mean(axis=0) - np.median(change[around], axis=0)).max())
    return max(traces)


COLOURS = st.tuples(*[st.sampled_from([0, 128, 255])] * 3)
OBSTACLES = st.tuples(st.integers(0, 269), st.integers(0, 479), st.integers(3, 24), st.integers(3, 30), COLOURS)


@settings(phases=[Phase.generate])  # shrinking takes minutes
@given(st.lists(OBSTACLES, min_size=1, max_size=5), st.integers(0, 99))
def test_an_obstacle_that_the_head_missed_leaves_no_ghost(planted, seed):
    assert ghost_of(planted, seed) < 5


def test_that_test_sees_an_obstacle_that_is_not_painted_over():
    assert ghost_of([(200, 200, 4, 4, MAGENTA)], 0, paint=lambda frame, seascape, rng: frame) > 40


def test_no_pixel_of_the_frames_water_is_kept_but_its_look_is():
    mask, frame = layout(), scene(0)
    painted = painted_over(frame, Seascape(mask, [], LARS, WATERS), np.random.default_rng(0))
    assert np.array_equal(painted[mask == OBSTACLE], frame[mask == OBSTACLE])
    real, drawn = (one[200:, 280:].astype(float) for one in (frame, painted))
    assert abs(np.corrcoef(*(np.diff(one[..., 1], axis=0).ravel() for one in (real, drawn)))[0, 1]) < 0.1
    assert np.abs(frame[mask == WATER].mean(axis=0) - painted[mask == WATER].mean(axis=0)).max() < 12
    assert painted[112:140, 40:200].mean() < painted[112:140, 280:].mean() - 5  # the shore's reflection


@given(st.integers(1, 70), st.integers(1, 70), st.integers(0, 999))
def test_any_layout_of_any_size_can_be_painted(width, height, seed):
    rng = np.random.default_rng(seed)
    ids = rng.choice(np.uint8([OBSTACLE, WATER, SKY, IGNORE]), rng.integers(1, 5))
    mask = np.array(Image.fromarray(rng.choice(ids, (3, 4))).resize((width, height), Image.Resampling.NEAREST))
    frame = rng.integers(256, size=(height, width, 3), dtype=np.uint8)
    painted = painted_over(frame, Seascape(mask, [], LARS, WATERS), rng)
    is_real = np.isin(mask, (OBSTACLE, IGNORE))
    assert np.array_equal(painted[is_real], frame[is_real])


def test_noise_takes_the_direction_of_the_waves():
    rng = np.random.default_rng(0)
    waves = ndimage.gaussian_filter(rng.standard_normal((120, 200), np.float32), (0.7, 4))
    noise = noise_like(waves, np.ones(waves.shape, bool), rng)
    assert noise.std() == pytest.approx(1, abs=0.1)
    assert np.diff(noise, axis=0).std() > 3 * np.diff(noise, axis=1).std()


def test_the_guided_filter_is_a_ridge_regression_in_each_square():
    rng = np.random.default_rng(0)
    guide, maps = rng.random((3, 12, 12), np.float32), rng.random((1, 12, 12), np.float32)
    predictions = []
    for y, x in np.ndindex(3, 3):  # every square that holds the pixel (5, 5)
        colours, values = guide[:, 3 + y : 6 + y, 3 + x : 6 + x].reshape(3, -1).T, maps[0, 3 + y : 6 + y, 3 + x : 6 + x]
        penalty = np.c_[np.sqrt(9 * 0.01) * np.eye(3), np.zeros(3)]
        fit = np.linalg.lstsq(np.r_[np.c_[colours, np.ones(9)], penalty], np.r_[values.ravel(), 0, 0, 0], None)[0]
        predictions.append(fit @ np.r_[guide[:, 5, 5], 1])
    assert fit_to_guide(maps, guide, 3, 0.01).applied(guide, 0)[5, 5] == pytest.approx(np.mean(predictions), abs=1e-4)


def test_real_frames_through_the_real_head(starter_bundle, real_pairs, data, tmp_path):
    """Specks that are planted on the water are too small for the head."""
    truths, rng = {}, np.random.default_rng(0)
    for source in (one for one in lars().sources if one.photo.stem.startswith(("inhouse_seq_191", "yt009", "yt052"))):
        frame = np.array(Image.open(source.photo).resize((960, 540)))
        truth = np.asarray(Image.open(source.mask).resize((960, 540), Image.Resampling.NEAREST))
        for y, x in rng.choice(np.argwhere(ndimage.minimum_filter(truth == WATER, 41, mode="constant")), 8):
            frame[y : y + 6, x : x + 8] = MAGENTA
        save(tmp_path / f"frames/{source.photo.stem}.png", frame)
        truths[f"frames:{source.photo.stem}.png"] = truth
    save(tmp_path / "frames/lens cap.png", np.zeros((540, 960, 3), np.uint8))
    out = tmp_path / "out"
    options = "--limit", 4, "--plan", "small-10", "--weather", "clear"
    printed = whitecap("run", starter_bundle, real_pairs, "-o", out, "--frames", tmp_path / "frames", *options)
    assert "Frames: 4 listed, 4 ranked, 3 used, 1 skipped as unreadable." in printed
    kept = [record for record in records(out) if record.get("frame") and record["status"] == "kept"]
    assert len(kept) >= 3
    for record in kept:
        image, mask, truth = (
            read(out / record["image"]).astype(int),
            read(out / record["mask"]),
            truths[record["source"]],
        )
        is_magenta = image[..., ::2].min(axis=2) - image[..., 1] > 50
        assert not (is_magenta & (mask == WATER)).any()
        is_obstacle = mask == OBSTACLE
        for left, top, right, bottom in (one["box"] for one in record["placed"]):
            is_obstacle[top:bottom, left:right] = False
        assert (truth[is_obstacle] == OBSTACLE).mean() > 0.75
        assert (mask[truth == WATER] == WATER).mean() > 0.7


@pytest.fixture
def run(starter_bundle, real_pairs, tmp_path, monkeypatch):
    """With a head that knows `scene`'s layout and cannot read a red frame, and a check that passes all."""

    def predict(self, picture):
        classes = np.eye(3, dtype=np.float32)[layout(74, 56)].transpose(2, 0, 1)
        red, green, _ = np.asarray(picture).mean(axis=(0, 1))
        features = classes[:, ::2, ::2].transpose(1, 2, 0)
        return Prediction(classes * 0 + 1 / 3 if red > green + 60 else classes, classes[0], features)

    def check(self, image, mask, changed):
        return CheckResult(None, np.zeros_like(changed), np.zeros_like(changed), [])

    def run(out="out", limit=4, stop_after=None, **options):
        options = {"frames": tmp_path / "frames", "limit": limit, "steps": 1} | options
        with package.run(starter_bundle, real_pairs, out and tmp_path / out, **options) as samples:
            made = list(islice(samples, stop_after))
        return made, samples

    monkeypatch.setattr(Checker, "predict", predict)
    monkeypatch.setattr(Checker, "check", check)
    return run


def add_frames(folder, seeds, copies=1):
    """The copies differ in their noise, as a moored camera's frames do."""
    for seed in seeds:
        for copy in range(copies):
            frame = scene(seed, 160, 90) + np.random.default_rng(copy).normal(0, 3, (90, 160, 3))
            save(folder / f"frames/{seed:02d}-{copy:04d}.jpg", frame.clip(0, 255).astype(np.uint8))


def scenes_of(samples):
    return Counter(one.source[7:9] for one in samples if one.details.get("frame") and one.status == "kept")


def test_half_come_from_frames_in_turns_and_near_duplicates_count_once(run, tmp_path):
    add_frames(tmp_path, [1], copies=60)
    add_frames(tmp_path, [2, 3])
    made, finished = run(limit=6)
    assert [bool(sample.details.get("frame")) for sample in made] == [False, True] * 6
    assert scenes_of(made) == {"01": 2, "02": 2, "03": 2}
    assert {sample.image.shape for sample in made[1::2]} == {(90, 160, 3)}
    assert (finished.queue.total, finished.queue.left) == (12, 12)
    again, finished = run(limit=6)
    assert (again, finished.queue.total, finished.queue.left) == ([], 12, 0)
    assert scenes_of(run("more", limit=2, recipe={"composite": {"frame_share": 0.75}})[0]).total() == 6


def test_frames_unlike_the_labelled_photos_come_first_and_unreadable_ones_are_made_up_for(run, real_pairs, tmp_path):
    add_frames(tmp_path, [1, 2])
    photo = Image.open(next((real_pairs / "images").iterdir()))
    save(tmp_path / "frames/labelled.jpg", photo)
    save(tmp_path / "frames/nearly.jpg", photo.point(lambda level: level * 0.92))
    save(tmp_path / "frames/red.jpg", scene(0) // np.uint8([1, 4, 4]) | np.uint8([200, 0, 0]))
    write(tmp_path / "frames/torn.jpg", "no picture")
    save(tmp_path / "frames/masks/01.png", scene(5))
    save(tmp_path / "frames/test/01.png", scene(6))
    made, finished = run(limit=2)
    (skipped,) = (sample for sample in made if sample.status != "kept")
    assert (skipped.source, skipped.reason) == ("frames:red.jpg", "skipped: the head cannot read 100% of the frame")
    assert scenes_of(made) == {"01": 1, "02": 1}
    notes = " ".join(finished.queue.frames.notes())
    assert ("left out 2 pictures" in notes, "frames:torn.jpg, are damaged" in notes) == (True, True)
    assert {sample.source for sample in run("all", limit=8)[0]} & {"frames:labelled.jpg", "frames:nearly.jpg"} == {
        "frames:nearly.jpg"
    }


def test_new_frames_extend_a_folder_even_if_old_ones_are_gone(run, tmp_path):
    run(frames=None)
    add_frames(tmp_path, [1, 2])
    assert scenes_of(run()[0]) == {"01": 2, "02": 2}
    before, _ = contents(tmp_path / "out")
    add_frames(tmp_path, [3])
    (tmp_path / "frames/01-0000.jpg").unlink()
    assert scenes_of(run()[0]) == {"03": 2}
    add_frames(tmp_path, [2], copies=3)
    save(tmp_path / "frames/01-0000.jpg", scene(4))  # the camera has begun its numbers again
    made, _ = run()
    assert {sample.source.partition("#")[0] for sample in made} == {"frames:01-0000.jpg"}
    assert before.items() <= contents(tmp_path / "out")[0].items()
    assert run()[0] == run(frames=None)[0] == []


def test_a_frames_sample_is_vetoed_its_folder_renamed_and_a_total_reached(run, tmp_path):
    add_frames(tmp_path / "frames", [1, 2, 3])
    first, second, *_ = (sample for sample in run(limit=3)[0] if sample.details.get("frame"))
    (tmp_path / "frames/frames").rename(tmp_path / "frames/monday")
    assert run(limit=3)[0] == []
    package.veto(tmp_path / "out", [first.name, second.name])
    (tmp_path / "frames/monday" / second.source.rpartition("/")[2]).unlink()
    assert [(sample.source, sample.variant) for sample in run(limit=3)[0]] == [(first.source, 1)]

    made, _ = run("total", total=10)
    assert Counter(bool(sample.details.get("frame")) for sample in made) == {False: 5, True: 5}


@pytest.mark.parametrize("options", [{}, {"weather": "fog=0.5", "batch_size": 2}])
def test_a_resumed_run_with_frames_is_an_unbroken_one(run, tmp_path, monkeypatch, options):
    monkeypatch.setattr(frame_ranking, "FIRST_POOL", 2)
    monkeypatch.setattr(frame_ranking, "GROWTH", 2)
    add_frames(tmp_path, range(12))
    made, _ = run("whole", limit=6, **options)
    for _ in range(4):
        run("broken", limit=6, stop_after=3, **options)
    assert contents(tmp_path / "broken") == contents(tmp_path / "whole")
    if options:
        assert 5 <= sum(sample.details["weather"] == "fog" for sample in made) <= 7


def test_shards_share_the_frames_and_a_merged_folder_is_complete(run, tmp_path):
    add_frames(tmp_path, range(8))
    first, second = (scenes_of(run(f"shard-{number}", shard=f"{number}/2")[0]) for number in (1, 2))
    assert (first.total(), second.total(), first & second) == (2, 2, {})
    package.merge([tmp_path / "shard-1", tmp_path / "shard-2"], tmp_path / "out")
    assert run()[0] == []


def test_the_first_sample_from_a_frame_does_not_wait_for_the_others(run, tmp_path):
    add_frames(tmp_path, [1, 2, 3])
    for copy in range(1500):
        shutil.copyfile(tmp_path / "frames/01-0000.jpg", tmp_path / f"frames/copy-{copy}.jpg")
    made, stopped = run(None, stop_after=2, latency="1h")  # which keeps the run from working ahead
    assert made[1].details["frame"]
    assert len(stopped.queue.frames.index.thumbnails) <= frame_ranking.FIRST_POOL
    assert scenes_of(run(None)[0]).keys() >= {"02", "03"}


def test_frames_of_any_shape_and_kind_are_used_upright(run, tmp_path):
    sizes = [(1, 1), (9, 5), (3000, 12), (20, 900), (2500, 1400)]
    for seed, size in enumerate(sizes):
        save(tmp_path / f"frames/{seed}.png", Image.fromarray(scene(seed)).resize(size))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save(tmp_path / "frames/turned.JPG", np.rot90(scene(5, 200, 100)).copy(), exif=exif)
    save(tmp_path / "frames/día 1/grey.png", scene(6, 210, 100)[..., 1])
    save(tmp_path / "frames/12-bit.png", scene(7, 220, 100)[..., 2].astype(np.uint16) * 16)
    made = [sample for sample in run(limit=8)[0] if sample.details.get("frame")]
    assert [sample.reason for sample in made if sample.status != "kept"] == ["skipped: the frame is blank"]
    wanted = {*sizes[1:], (200, 100), (210, 100), (220, 100)}
    assert {Size.of(sample.mask) for sample in made if sample.status == "kept"} == wanted


def test_what_frames_cannot_go_with(starter_bundle, marine_bundle, snow_bundle, real_pairs, tmp_path):
    add_frames(tmp_path, [1])
    write(tmp_path / "videos/trip.mp4", "")

    def refused(bundle, *options, frames="frames"):
        return refusal("run", bundle, real_pairs, "-o", tmp_path / "out", "--frames", tmp_path / frames, *options)

    assert "Leave out --no-filter" in refused(starter_bundle, "--no-filter")
    assert "--layout flat" in refused(starter_bundle, "--layout", "source")
    assert "--recipe marine" in refused(starter_bundle, "--recipe", "marine-paper")
    assert "marine bundle" in refused(snow_bundle)
    assert "a bundle with a checker" in refused(marine_bundle)
    assert "ffmpeg" in refused(starter_bundle, frames="videos")
    assert "is not a folder" in refused(starter_bundle, frames="nowhere")
    assert not (tmp_path / "out").exists()
