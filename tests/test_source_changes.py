"""Sources that are saved again, renamed, corrected and removed between runs."""

import json
import os
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import whitecap as package
from support.tools import (
    QUICK,
    buoy_dataset,
    contents,
    named,
    read,
    records,
    refusal,
    repaint,
    save,
    seascape,
    warnings_of,
    whitecap,
    write,
)
from tests.made_up import ENCODINGS, coco_fields
from whitecap.datasets.source_content import Content

SKY = slice(2, 8), slice(2, 8)  # 36 pixels, far from any buoy


@pytest.fixture
def pairs(tmp_path):
    return buoy_dataset(tmp_path / "data", range(4))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def command(marine_bundle, pairs, out, tmp_path):
    recipe = write(tmp_path / "few.toml", "composite.placed_objects = 1.5")
    command = ["run", marine_bundle, pairs, "-o", out, *QUICK, "--count", 2, "--recipe", recipe]
    whitecap(*command)
    return command


def save_again(pairs):
    for path in pairs.glob("masks/*"):
        save(path, ENCODINGS["grey in RGB"](read(path)))
    for path in pairs.glob("images/*"):
        save(path, read(path), quality=70)


def rename_the_folder(pairs):
    (pairs / "masks").rename(pairs / "labels")


def renumber(pairs):
    """Each takes the name that another had."""
    for index in reversed(range(4)):
        for part, suffix in (("masks", "png"), ("images", "jpg")):
            (pairs / f"{part}/{index}.{suffix}").rename(pairs / f"{part}/{index + 1}.{suffix}")


def convert_the_photos(pairs):
    for path in pairs.glob("images/*"):
        save(path.with_suffix(".png"), read(path))
        path.unlink()


@pytest.mark.parametrize(
    "changes", [[save_again], [rename_the_folder], [renumber], [convert_the_photos], [save_again, rename_the_folder]]
)
def test_saving_again_and_renaming_change_nothing(command, pairs, out, changes):
    before = contents(out)
    for change in changes:
        change(pairs)
    for _ in range(2):
        printed = whitecap(*command)
        assert ("0 kept" in printed, "Removed" in printed, contents(out)) == (True, False, before)
    assert "4 kept" in whitecap(*command, "--count", 3)
    for record in records(out)[-4:]:  # each is still made from its own source
        buoy = 20 + 9 * int(record["source"][6])
        assert 1 not in read(out / record["mask"])[84:96, buoy : buoy + 20]


@pytest.mark.parametrize("is_renamed", [False, True])
def test_a_correction_withdraws_that_sources_samples_and_taking_it_back_restores_them(command, pairs, out, is_renamed):
    pictures, before = contents(out)
    path = pairs / "masks/1.png"
    times = path.stat()
    repaint(path, *SKY, 1)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    if is_renamed:
        rename_the_folder(pairs)
    whitecap(*command, "--dry-run")
    assert contents(out) == (pictures, before)
    printed = whitecap(*command)
    assert ("Withdrew 2 samples" in printed, "2 kept" in printed, "6 from before" in printed) == (True, True, True)
    assert {record["source"] for record in named(out, "withdrawn").values()} == {"masks/1.png"}
    assert set(pictures.values()) < set(contents(out)[0].values())
    assert [(read(out / record["mask"])[SKY] == 1).all() for record in records(out)[-2:]] == [True, True]

    repaint(next(pairs.glob("*/1.png")), *SKY, 2)
    assert "Put back 2 withdrawn samples" in whitecap(*command)
    assert named(out).keys() == {record["name"] for record in before}
    assert pictures.items() < contents(out)[0].items()


def test_a_corrected_object_is_withdrawn_from_every_sample_that_it_was_placed_in(command, pairs, out):
    holding = {
        name
        for name, record in named(out).items()
        if "masks/2.png" in (record["source"], *(placed["from"] for placed in record["placed"]))
    }
    assert 2 < len(holding) < 8
    repaint(pairs / "masks/2.png", slice(84, 96), slice(None), 1)  # it was only a wave
    whitecap(*command)
    assert named(out, "withdrawn").keys() == holding
    assert len(named(out)) == 8


def test_a_sample_that_went_ashore_is_reported_and_its_mask_withdrawn(command, pairs, out):
    shutil.rmtree(out / "images")
    repaint(pairs / "masks/0.png", *SKY, 1)
    assert "2 withdrawn samples, such as images/0-" in warnings_of(*command)
    assert (len([*out.glob("withdrawn/*")]), len([*out.glob("images/*")])) == (2, 2)


def test_a_vetoed_sample_stays_out_through_a_correction_and_a_stale_one_through_an_undo(command, pairs, out):
    whitecap("veto", out, "masks/0.png")
    first, second = named(out, "vetoed")
    repaint(pairs / "masks/0.png", *SKY, 1)
    whitecap(*command)
    assert "withdrawn instead" in whitecap("veto", out, first, "--undo")
    assert first in named(out, "withdrawn")
    repaint(pairs / "masks/0.png", *SKY, 2)
    whitecap(*command)
    assert (first in named(out), [*named(out, "vetoed")]) == (True, [second])


def test_a_removed_source_is_reported_and_an_unreadable_one_loses_nothing(command, pairs, out):
    before = contents(out)
    (pairs / "masks/3.png").unlink()
    write(pairs / "images/0.jpg", "half copied")
    printed = whitecap(*command)
    assert "Removed from the dataset: masks/3.png." in printed
    assert "cannot be read, so its samples stay" in printed
    assert contents(out) == before


def test_a_renamed_source_is_vetoed_by_either_path_unless_that_could_mean_another(command, pairs, out):
    renumber(pairs)
    whitecap(*command)
    assert {record["source"] for record in package.veto(out, "masks/4.png")} == {"masks/3.png"}
    assert "could mean samples of masks/0.png or of masks/1.png" in refusal("veto", out, "masks/1.png")


def test_a_new_source_under_a_renamed_ones_path_shares_no_file_name_with_it(marine_bundle, pairs, out):
    command = "run", marine_bundle, pairs, "-o", out, *QUICK, "--layout", "source"
    whitecap(*command)
    renumber(pairs)
    buoy_dataset(pairs / "new", [9])
    (pairs / "new/masks/9.png").rename(pairs / "masks/0.png")
    (pairs / "new/images/9.jpg").rename(pairs / "images/0.jpg")
    assert "1 kept, 0 rejected, 0 skipped, 0 failed" in whitecap(*command)
    assert "5 kept, 0 rejected, 0 skipped, 0 failed" in whitecap(*command, "--count", 2)
    assert "0 kept" in whitecap(*command, "--count", 2)


def test_outlines_that_are_exported_again_change_only_what_was_corrected(marine_bundle, tmp_path, out):
    fields = coco_fields(["obstacle", "water", "sky"])
    save(tmp_path / "coco/a.jpg", np.uint8([(200, 0, 0), (0, 0, 90), (200, 200, 255)])[seascape()])
    labels = write(tmp_path / "coco/labels.json", json.dumps(fields))
    command = "run", marine_bundle, tmp_path / "coco", "-o", out, *QUICK
    whitecap(*command)
    write(labels, json.dumps(fields | {"annotations": fields["annotations"][::-1]}, indent=2))
    assert "0 kept" in whitecap(*command)
    write(labels, json.dumps(fields | {"annotations": fields["annotations"][1:]}))
    assert "Withdrew 1 sample " in whitecap(*command)


def test_a_corrected_shard_is_merged_again(command, pairs, tmp_path):
    shards = {number: [*command, "--shard", f"{number}/2", "-o", tmp_path / f"shard-{number}"] for number in (1, 2)}
    merge = "merge", tmp_path / "shard-1", tmp_path / "shard-2", "-o", tmp_path / "merged"
    for shard in shards.values():
        whitecap(*shard)
    whitecap(*merge)
    repaint(pairs / "masks/0.png", *SKY, 1)
    whitecap(*shards[1])
    assert "Merged 8 kept" in whitecap(*merge)
    assert named(tmp_path / "merged", "withdrawn").keys() == named(tmp_path / "shard-1", "withdrawn").keys() != set()
    save_again(pairs)
    assert "0 kept" in whitecap(*command, "-o", tmp_path / "merged")


def test_other_settings_withdraw_nothing(command, pairs, out):
    before = contents(out)
    repaint(pairs / "masks/0.png", *SKY, 1)
    assert "differs in its seed" in refusal(*command, "--seed", 1)
    assert contents(out) == before


@pytest.mark.parametrize("quality", [60, 95])
def test_real_photos_are_known_after_compression_and_told_from_each_other(data, tmp_path, quality):
    sources = [
        one for name in ("lars/val", "mastr1325-layout") for one in package.Dataset.open(data / name).sources[:10]
    ]
    known = [Content.of(source, seascape(), read(source.photo)) for source in sources]
    for source, content in zip(sources, known, strict=True):
        again = Content.of(source, seascape(), read(save(tmp_path / "a.jpg", read(source.photo), quality=quality)))
        assert [again.is_like(other) for other in known] == [other is content for other in known]


STEPS = st.tuples(st.sampled_from(["veto", "undo", "carry", "correct", "add", "rename", "grow"]), st.integers(0, 99))


@settings(max_examples=8)
@given(st.lists(st.lists(STEPS, min_size=1, max_size=3), min_size=3, max_size=3), st.sampled_from(["flat", "source"]))
def test_whatever_happens_between_runs_each_source_has_its_count_of_current_samples(
    marine_bundle, tmp_path_factory, days, layout
):
    folder = tmp_path_factory.mktemp("days")
    data, out, count, pictures = buoy_dataset(folder / "data", range(2)), folder / "out", 1, {}
    for steps in [[], *days]:
        for step, number in steps:
            masks = sorted(data.glob("*/*.png"))
            chosen = sorted(named(out, "vetoed" if step == "undo" else "kept").items())
            name, record = chosen[number % len(chosen)] if chosen else (None, None)
            if step in ("veto", "undo") and name:
                package.veto(out, name, undo=step == "undo")
            elif step == "carry" and name and (out / record["image"]).exists():
                (out / record["image"]).rename(folder / f"{name}.ashore")
            elif step == "correct":
                repaint(masks[number % len(masks)], *SKY, number % 3)
            elif step == "add":
                buoy_dataset(data, [len(masks)], masks[0].parent.name)
            elif step == "rename":
                masks[0].parent.rename(data / ("labels" if masks[0].parent.name == "masks" else "masks"))
            count += step == "grow"
        options = {"size": "128x64", "steps": 1, "filter": False, "layout": layout, "batch_size": 2}
        for sample in package.run(marine_bundle, data, out, count=count, **options):
            assert (sample.status, sample.name in pictures) == ("kept", False)
            pictures[sample.name] = (out / named(out)[sample.name]["image"]).read_bytes()

        assert set(pictures.values()) <= {path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        assert {str(path.relative_to(out)) for path in out.glob("images/*")} <= {r["image"] for r in records(out)}
        for path in data.glob("*/*.png"):
            own = [record for record in named(out).values() if record["source"].endswith(f"/{path.name}")]
            assert len(own) >= count
            assert all(np.isin(read(out / one["mask"])[SKY], (read(path)[4, 4], 255)).all() for one in own)
