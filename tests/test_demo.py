"""The README's first command, and what the starters that it runs on must be able to do."""

from unittest import mock

import numpy as np
import pytest
from huggingface_hub import constants

import whitecap as package
from support import planted_objects
from support.tools import read, records, whitecap, write
from whitecap.recipes import STARTERS


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    with mock.patch.object(constants, "HF_HUB_OFFLINE", True):
        return folder, whitecap("demo", "-o", folder)


def test_the_demo_needs_no_network_and_says_what_comes_next(demo):
    folder, printed = demo
    assert [len([*folder.glob(f"{recipe}/images/*.png")]) for recipe in ("marine", "snow")] == [16, 8]
    assert all(
        words in printed
        for words in (str(folder / "snow/report.html"), "not for making training data", "export marine")
    )


def test_the_snow_starter_paints_snow(demo):
    for record in records(demo[0] / "snow"):
        image, label = (read(demo[0] / "snow" / record[kind]) for kind in ("image", "mask"))
        assert (label == 10).mean() > 0.03
        assert image[label == 10].mean() > 215


def test_the_snow_starters_filter_catches_planted_objects(demo):
    outcomes = planted_objects.rates(demo[0] / "snow-bundle", scenes=60)
    assert np.mean(outcomes["planted objects caught"]) >= 0.9
    assert np.mean(outcomes["clean candidates wrongly discarded"]) <= 0.1


def test_prompts_steer_the_marine_starter(demo, tmp_path):
    def colour(scene, sky):
        recipe = write(tmp_path / "r.toml", f'prompt.scenes = ["{scene}"]\nprompt.styles.sky = ["{sky}"]')
        samples = package.run(demo[0] / "marine-bundle", STARTERS / "scenes/marine", recipe=recipe, filter=False)
        return np.mean([sample.image[sample.mask == 2].mean(0) for sample in samples], axis=0)

    day, night, sunset = (
        colour("on a bright summer day", "clear blue"),
        colour("at night", "dark night"),
        colour("at sunset", "orange sunset"),
    )
    assert day.mean() > night.mean() + 40
    assert sunset[0] - sunset[2] > day[0] - day[2] + 40


def test_the_starters_are_small():
    assert sum(path.stat().st_size for path in STARTERS.rglob("*") if path.is_file()) < 25e6
