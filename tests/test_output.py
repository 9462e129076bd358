"""The output folder: nothing collides, nothing is half there, and nobody's files are touched."""

import errno
import shutil

import pytest
from click.testing import CliRunner

import whitecap as package
from support.tools import (
    MARINE_CLASSES,
    QUICK,
    contents,
    marine_dataset,
    noise_photo,
    read,
    records,
    refusal,
    save,
    seascape,
    whitecap,
    write,
)
from whitecap.cli import main
from whitecap.datasets import output


@pytest.fixture
def command(marine_bundle, tmp_path):
    return ["run", marine_bundle, marine_dataset(tmp_path / "data"), "-o", tmp_path / "out", *QUICK]


def test_names_never_collide(command, tmp_path):
    for name in ("a/x.png", "b/x.png", "a/X.png", "a/x y.png", "a/x-y.png", "a/海.png", "a/=1.png"):
        save(tmp_path / "data/masks" / name, seascape())
    whitecap(*command, "--count", 2)
    assert len({path.name.lower() for path in (tmp_path / "out/images").iterdir()}) == 18


@pytest.mark.parametrize("name", ["notes.txt", "images/0.png", "run.json"])
def test_a_folder_that_holds_other_files_is_refused(command, tmp_path, name):
    mine = write(tmp_path / "out" / name, "{}")
    assert "holds other files" in refusal(*command)
    assert [path for path in (tmp_path / "out").rglob("*") if path.is_file()] == [mine]


def test_a_full_disk_leaves_no_half_sample_and_the_same_command_finishes(command, tmp_path, monkeypatch):
    written, write_whole = [], output.write_whole

    def until_full(path, data):
        written.append(path.parent.name)
        if written.count("images") == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_whole(path, data)

    with monkeypatch.context() as full:
        full.setattr(output, "write_whole", until_full)
        assert "No space left" in refusal(*command)
    out = tmp_path / "out"
    assert len(records(out)) == len([*out.glob("images/*")]) == len([*out.glob("masks/*")]) == 1
    assert "1 kept, 0 rejected, 0 skipped, 0 failed, 1 from before" in whitecap(*command)
    whitecap(*command, "-o", tmp_path / "unbroken")
    assert contents(out) == contents(tmp_path / "unbroken")


def test_a_larger_count_extends_a_run_with_a_torn_last_record(command, tmp_path):
    whitecap(*command)
    log = tmp_path / "out/samples.jsonl"
    log.write_bytes(log.read_bytes()[:-40])
    whitecap(*command, "--count", 2)
    whitecap(*command, "--count", 2, "-o", tmp_path / "unbroken")
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("change", "what"), [(["--seed", 1], "seed"), (["--steps", 3], "recipe"), (["--classes", "lars"], "classes")]
)
def test_other_settings_are_refused(command, tmp_path, change, what):
    write(tmp_path / "data/classes.csv", "id,name\n0,boat\n1,water\n2,sky")
    whitecap(*command)
    before = contents(tmp_path / "out")
    assert f"differs in its {what}" in refusal(*command, *change)
    assert contents(tmp_path / "out") == before


def test_samples_are_not_removed_because_their_records_were(command, tmp_path):
    whitecap(*command)
    (tmp_path / "out/samples.jsonl").unlink()
    assert "has lost its samples.jsonl" in refusal(*command, "--limit", 1)
    assert len([*tmp_path.glob("out/images/*")]) == 2


def test_records_that_an_editor_has_saved_again_are_read_or_left_alone(command, tmp_path):
    whitecap(*command)
    log = tmp_path / "out/samples.jsonl"
    lines = log.read_bytes().splitlines()
    log.write_bytes(b"\r".join(lines))
    assert "end in CR alone" in refusal(*command)
    log.write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join(lines))
    assert "2 from before" in whitecap(*command)


def test_a_second_run_at_the_same_time_is_refused(command, marine_bundle, tmp_path):
    first = package.run(marine_bundle, tmp_path / "data", tmp_path / "out", size="128x64", filter=False, steps=2)
    next(first)
    assert "Another run is writing" in refusal(*command)
    assert "Another run is writing" in refusal("veto", tmp_path / "out", "masks/0.png")
    assert len([*first]) == 1


def test_one_bad_source_is_recorded_and_tried_again_once_mended(command, tmp_path):
    photo = tmp_path / "data/images/0.png"
    whole = photo.read_bytes()
    photo.write_bytes(whole[:500])
    assert "1 samples failed" in refusal(*command)
    assert sorted(record["status"] for record in records(tmp_path / "out")) == ["failed", "kept"]
    photo.write_bytes(whole)
    whitecap(*command)
    assert [record["status"] for record in records(tmp_path / "out")] == ["kept", "kept"]


def test_output_inside_the_dataset_is_not_taken_for_sources(command, tmp_path):
    whitecap(*command, "-o", tmp_path / "data/out")
    assert (
        len(package.Dataset.open(tmp_path / "data").sources)
        == len(package.Dataset.open(tmp_path / "data/out").sources)
        == 2
    )


def test_finished_samples_outlive_their_records_and_their_images(command, tmp_path):
    out = tmp_path / "out"
    whitecap(*command, "--count", 2)
    before, log = contents(out), (out / "samples.jsonl").read_bytes()
    (out / "samples.jsonl").write_bytes(log[: len(log) // 3])
    assert "3 samples failed" in refusal(*command, "--count", 2, "--plan", "steps-4")
    assert contents(out)[0] == before[0]
    assert "3 kept" in whitecap(*command, "--count", 2)
    assert contents(out) == before

    (out / "images").rename(tmp_path / "ashore")
    assert "0 kept, 0 rejected, 0 skipped, 0 failed, 4 from before" in whitecap(*command, "--count", 2)
    assert (len([*out.glob("masks/*")]), (out / "images").exists()) == (4, False)
    (tmp_path / "ashore").rename(out / "images")
    assert contents(out) == before


@pytest.mark.parametrize("edited", [False, True])
def test_what_a_kill_left_is_removed_unless_it_was_edited(command, tmp_path, monkeypatch, edited):
    write_whole = output.write_whole

    def killed_before_the_image(path, data):
        if path.parent.name == "images":
            raise SystemExit(9)
        write_whole(path, data)

    with monkeypatch.context() as killed:
        killed.setattr(output, "write_whole", killed_before_the_image)
        killed.setattr(output, "remove_unfinished", lambda _: None)  # a kill leaves no time for it
        assert CliRunner().invoke(main, [*map(str, command), "--limit", "1"]).exit_code == 9
    (mask,) = tmp_path.glob("out/masks/*")
    if edited:
        save(mask, seascape(shift=7))
    whitecap(*command, "--shard", "2/2")
    assert mask.exists() == edited


def test_an_edited_class_table_stays(command, tmp_path):
    whitecap(*command)
    table = write(tmp_path / "out/classes.csv", "my own notes")
    whitecap(*command, "--count", 2)
    assert table.read_text() == "my own notes"


def test_a_class_may_get_its_role_between_runs(command, tmp_path):
    write(tmp_path / "data/classes.csv", MARINE_CLASSES + "3,kraken\n")
    whitecap(*command)
    write(tmp_path / "data/classes.csv", "id,name,role\n0,obstacle\n1,water\n2,sky\n3,kraken,keep")
    assert "2 from before" in whitecap(*command, "--count", 2)
    assert "3,kraken,,keep" in (tmp_path / "out/classes.csv").read_text()


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".bmp", ".tif", ".webp"])
def test_generated_pictures_are_known_under_any_name(marine_bundle, tmp_path, suffix):
    data, out = tmp_path / "data", tmp_path / "out"
    write(data / "classes.csv", MARINE_CLASSES)
    save(data / "masks/a.png", seascape())
    save(data / f"images/a{suffix}", noise_photo((64, 128)))
    whitecap("run", marine_bundle, data, "-o", out, *QUICK, "--layout", "source")
    assert "generated by Whitecap" in refusal("run", marine_bundle, out, "-o", tmp_path / "never", *QUICK)

    shutil.copyfile(out / f"images/a_wc000{suffix}", data / f"images/b{suffix}")
    shutil.copyfile(data / "masks/a.png", data / "masks/b.png")
    shutil.copyfile(out / "masks/a_wc000.png", data / "masks/c.png")
    save(data / "images/c.jpg", read(out / f"images/a_wc000{suffix}"))  # saved again, without its mark
    printed = whitecap("run", marine_bundle, data, "-o", tmp_path / "again", *QUICK)
    assert "Left out 2 pairs that Whitecap generated" in printed
    assert [record["source"] for record in records(tmp_path / "again")] == ["masks/a.png"]


def test_a_whole_output_folder_copied_into_the_train_split_hides_no_real_pair(marine_bundle, tmp_path):
    train = marine_dataset(tmp_path / "data/train")
    whitecap("run", marine_bundle, tmp_path / "data", "-o", tmp_path / "out", *QUICK)
    shutil.copytree(tmp_path / "out", train, dirs_exist_ok=True)
    whitecap("run", marine_bundle, tmp_path / "data", "-o", tmp_path / "again", *QUICK)
    assert contents(tmp_path / "again") == contents(tmp_path / "out")
