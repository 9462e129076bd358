"""What each released format stored still opens. An archive holds a miniature bundle, its tuning, masks and a run."""

import shutil
from pathlib import Path

import pytest

from tests.tools import psnr, read, records, refusal, whitecap


@pytest.fixture
def format_1(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("released") / "format-1.tar.xz", tmp_path)
    return tmp_path


def test_a_run_of_format_1_resumes_on_its_tuned_plan_and_makes_the_same_picture(format_1):
    out = format_1 / "out"
    kept, deleted = before = records(out)
    picture = read(out / deleted["image"])
    (out / deleted["image"]).unlink()
    assert "1 from before" in whitecap("run", format_1 / "bundle", format_1 / "data", "-o", out, "--no-filter")
    assert records(out)[0] == kept
    assert [(one["name"], one["plan"]) for one in records(out)] == [(one["name"], "steps-3") for one in before]
    assert psnr(read(out / deleted["image"]), picture) > 55


def test_a_bundle_of_format_1_has_int8_but_no_pooling(format_1):
    run = "run", format_1 / "bundle", format_1 / "data", "--no-filter", "-o", format_1 / "new", "--plan"
    assert "Export the bundle again" in refusal(*run, "steps-3+pooled")
    assert "2 kept" in whitecap(*run, "steps-3+int8")
