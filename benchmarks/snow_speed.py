"""Four full-size candidates for a small photo, and their filtering, by Whitecap and its peers, in one run.

python -m venv work/optimum && work/optimum/bin/pip install -r benchmarks/optimum-requirements.txt
python -m benchmarks.snow_speed PLAN...
"""

import gc
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

import whitecap
from benchmarks.common import print_table, timed_samples
from support.bundles import WORK, full_size
from support.data import DATA
from support.tools import read_mask, read_photo
from whitecap.arrays import Size
from whitecap.bundle.manifest import Bundle
from whitecap.imaging.resize import resize_mask, resize_photo
from whitecap.recipes import load_recipe
from whitecap.runtime.checks.filter import Vocabulary

SIZE = Size(256, 192)
# Random weights paint no snow. The filter does all its work, but may not ask for more candidates.
LENIENT = "surface.max_candidates = 4\nfilter = {min_coverage = 0, min_obstacle_pixels = 1000000}"


def one_photo(folder: Path, size: Size) -> tuple[whitecap.Dataset, dict[str, Any]]:
    """A photo that fills one tile, and the options to run it with."""
    rugd = whitecap.Dataset.open(DATA / "rugd")
    photo, mask = read_photo(rugd.sources[0]), read_mask(rugd.sources[0], rugd.classes)
    Bundle.open(folder).record_sizes([size])
    (WORK / "lenient.toml").write_text(LENIENT)
    source = whitecap.Source("a", resize_mask(mask, size), resize_photo(photo, size))
    return whitecap.Dataset([source], rugd.classes), {"size": str(size), "recipe": WORK / "lenient.toml"}


def peer_seconds(peer: str, python: object, models: Path, dataset: whitecap.Dataset, ours: whitecap.Sample) -> float:
    """For the region that `ours` repainted."""
    (source,), recipe = dataset.sources, load_recipe("snow")
    region = np.isin(source.mask, [one.id for one in dataset.classes if one.phrase in ours.details["ground"]])
    words = Vocabulary.of(dataset.classes.with_surface("snow"), recipe.filter.obstacles, None).words
    prompts = {"prompt": recipe.surface.prompt, "negative": recipe.surface.negative}
    np.savez(WORK / "task.npz", photo=source.photo, region=region, words=words, **prompts)
    command = [python, "-m", "benchmarks.snow_peer", peer, models, WORK / "task.npz"]
    return float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()[-1])


def main(plans: list[str]) -> None:
    models, folder = full_size("snow")
    dataset, options = one_photo(folder, SIZE)
    ours = timed_samples(folder, dataset, ["exact", *plans], **options)
    seconds = {f"Whitecap, {name}": one.seconds for name, one in ours.items()}
    gc.collect()
    for peer, python in (("diffusers", sys.executable), ("optimum", WORK / "optimum/bin/python")):
        print(seconds, flush=True)
        seconds[f"{peer} + transformers"] = peer_seconds(peer, python, models, dataset, ours["exact"].sample)
    baseline = seconds["diffusers + transformers"]
    print_table(["", "seconds", "speed"], [(name, f"{s:.1f}", f"{baseline / s:.2f}x") for name, s in seconds.items()])


if __name__ == "__main__":
    main(sys.argv[1:])
