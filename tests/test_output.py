"""The output folder: nothing collides, nothing is half there, and nobody's files are touched."""

import errno

import numpy as np
import pytest

import whitecap as package
from tests.tools import QUICK, contents, marine_dataset, read, records, refusal, save, seascape, whitecap, write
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


def test_a_changed_source_is_noticed(command, tmp_path):
    whitecap(*command)
    save(tmp_path / "data/images/1.png", np.zeros_like(read(tmp_path / "data/images/1.png")))
    assert "masks/1.png or its photo has changed" in refusal(*command, "--count", 2)


def test_a_second_run_at_the_same_time_is_refused(command, marine_bundle, tmp_path):
    first = package.run(marine_bundle, tmp_path / "data", tmp_path / "out", size="128x64", filter=False, steps=2)
    next(first)
    assert "Another run is writing" in refusal(*command)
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
