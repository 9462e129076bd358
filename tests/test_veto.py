"""`veto`, and samples that the user has taken away."""

import shutil
from pathlib import Path

import pytest

import whitecap as package
from support.tools import QUICK, contents, marine_dataset, named, records, refusal, warnings_of, whitecap, write
from whitecap.datasets import set_aside


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def command(marine_bundle, tmp_path, out):
    command = ["run", marine_bundle, marine_dataset(tmp_path / "data"), "-o", out, *QUICK, "--keep-conditions"]
    whitecap(*command)
    return command


def test_a_vetoed_sample_leaves_the_set_another_takes_its_place_and_it_can_come_back(command, out):
    before, (first, _) = contents(out), records(out)
    assert "Vetoed 1 sample," in whitecap("veto", out, first["name"])
    assert sorted(path.read_bytes() for path in out.glob("vetoed/*")) == sorted(
        before[0][Path(first[kind])] for kind in ("image", "mask", "condition")
    )
    assert len(package.Dataset.open(out).sources) == len([*out.glob("**/images/*")]) == 1
    assert "vetoed already" in whitecap("veto", out, first["name"])
    whitecap("veto", out, first["name"], "--undo")
    assert contents(out) == before

    whitecap("veto", out, first["name"])
    assert "1 kept, 0 rejected, 0 skipped, 0 failed, 1 from before" in whitecap(*command)
    assert (records(out)[-1]["source"], records(out)[-1]["variant"]) == (first["source"], 1)
    whitecap(*command, "--count", 3)
    images = [path.read_bytes() for path in out.glob("images/*")]
    assert (len(set(images)), before[0][Path(first["image"])] in images) == (6, False)
    assert "Put 1 sample back" in whitecap("veto", out, first["name"], "--undo")
    assert "0 kept" in whitecap(*command, "--count", 3)
    assert len([*out.glob("images/*")]) == 7


@pytest.mark.parametrize("form", ["{name}.png", "{image}", "{out}/{mask}", "ashore/{name}.png", "{source}", "{name}\r"])
def test_a_sample_is_named_in_any_usual_way(command, out, form):
    first = records(out)[0]
    assert [one["name"] for one in package.veto(out, form.format(out=out, **first))] == [first["name"]]
    package.veto(out, next(out.glob("vetoed/*")), undo=True)
    assert len(named(out)) == 2


def test_one_wrong_name_changes_nothing(command, out, tmp_path):
    before, name = contents(out), records(out)[0]["name"]
    assert f"Did you mean '{name}'?" in refusal("veto", out, name, name[:-1])
    for wrong in ("", "images", "..", "*"):
        assert "has no sample" in refusal("veto", out, name, wrong)
    assert "is not the output of a run" in refusal("veto", tmp_path / "data", name)
    assert contents(out) == before


def test_a_vetoed_image_that_is_copied_back_from_ashore_leaves_again(command, out, tmp_path):
    first = records(out)[0]
    shutil.move(out / "images", tmp_path / "ashore")
    assert "had been moved or deleted" in warnings_of("veto", out, first["name"])
    for copies in (1, 2):
        shutil.copytree(tmp_path / "ashore", out / "images", dirs_exist_ok=True)
        whitecap(*command)
        assert ((out / first["image"]).exists(), len([*out.glob("vetoed/*.image*")])) == (False, copies)


@pytest.mark.parametrize("moves", range(3))
@pytest.mark.parametrize("undo", [False, True])
def test_a_veto_that_is_cut_short_is_finished_by_the_next_run(command, out, monkeypatch, moves, undo):
    first, move, done = records(out)[0], shutil.move, []
    if undo:
        package.veto(out, first["name"])

    def until_the_cut(origin, target):
        if len(done) == moves:
            raise KeyboardInterrupt
        done.append(move(origin, target))

    with monkeypatch.context() as cut:
        cut.setattr(set_aside.shutil, "move", until_the_cut)
        with pytest.raises(KeyboardInterrupt):
            package.veto(out, first["name"], undo=undo)
    assert (out / first["mask"]).exists() or not (out / first["image"]).exists()
    whitecap(*command)
    assert [(out / first[kind]).exists() for kind in ("image", "mask", "condition")] == [undo] * 3
    assert len([*out.glob("vetoed/*")]) == (0 if undo else 3)


def test_a_record_cannot_have_a_file_outside_the_folder_moved(command, out, tmp_path):
    first, mine = records(out)[0], write(tmp_path / "mine.png", "mine")
    log = out / "samples.jsonl"
    write(log, log.read_text().replace(first["image"], "../mine.png"))
    whitecap("veto", out, first["name"])
    assert mine.read_text() == "mine"


def test_a_veto_in_a_shard_or_in_the_merge_holds_through_later_merges(command, tmp_path):
    shards, merged = [tmp_path / "shard-1", tmp_path / "shard-2"], tmp_path / "merged"
    for number, shard in enumerate(shards, 1):
        whitecap(*command, "--count", 3, "--shard", f"{number}/2", "-o", shard)
    early, late, _ = named(shards[0])
    whitecap("veto", shards[0], early)
    whitecap("merge", *shards, "-o", merged)
    whitecap("veto", shards[0], late)
    whitecap("veto", merged, ashore := next(iter(named(shards[1]))))
    assert "Merged 3 kept" in whitecap("merge", *shards, "-o", merged)
    assert named(merged, "vetoed").keys() == {early, late, ashore}
    assert (len([*merged.glob("images/*")]), len([*merged.glob("vetoed/*.image.png")])) == (3, 3)
