"""`tune` on a starter, whose pictures mean something, as random weights' do not.

python -m benchmarks.tuning marine|snow|lora TIME_LIMIT [PLAN]...
"""

import sys

import numpy as np

import whitecap
from support import landscapes
from support.bundles import bundle
from support.data import held_out_mastr
from whitecap.cli.results import show_tuning
from whitecap.recipes import STARTERS


def rendered(count: int) -> whitecap.Dataset:
    scenes = [landscapes.draw(np.random.default_rng([6, index])) for index in range(count)]
    sources = [whitecap.Source(str(index), scene.mask, scene.photo) for index, scene in enumerate(scenes)]
    return whitecap.Dataset(sources, whitecap.read_classes(STARTERS / "scenes/snow/classes.csv"))


if __name__ == "__main__":
    starter, time_limit, *plans = sys.argv[1:]
    recipe, dataset = ("snow", rendered(200)) if starter == "snow" else ("marine-paper", held_out_mastr()[1])
    folder, baseline = bundle(f"starter-{recipe}", recipe, starter=True), None
    if starter == "lora":
        folder, baseline = bundle("starter-lora", recipe, starter=True, lora=STARTERS / "marine-few-steps"), folder
    show_tuning(whitecap.tune(folder, dataset, time_limit=time_limit, plans=plans, baseline=baseline))
