"""`tune` on a starter, whose pictures mean something, as random weights' do not.

python -m benchmarks.tuning marine|snow TIME_LIMIT
"""

import sys

import numpy as np

import whitecap
from benchmarks.common import bundle, held_out_mastr
from training import landscapes
from whitecap.cli.results import show_tuning
from whitecap.recipes import STARTERS


def rendered(count: int) -> whitecap.Dataset:
    scenes = [landscapes.draw(np.random.default_rng([6, index])) for index in range(count)]
    sources = [whitecap.Source(str(index), scene.mask, scene.photo) for index, scene in enumerate(scenes)]
    return whitecap.Dataset(sources, whitecap.read_classes(STARTERS / "scenes/snow/classes.csv"))


if __name__ == "__main__":
    recipe, time_limit = sys.argv[1:]
    dataset = held_out_mastr()[1] if recipe == "marine" else rendered(200)
    show_tuning(whitecap.tune(bundle(f"starter-{recipe}", recipe, starter=True), dataset, time_limit=time_limit))
