"""Four full-size candidates for a small photo, and their filtering, by Whitecap and its peers, in one run.

python -m venv work/optimum && work/optimum/bin/pip install -r benchmarks/optimum-requirements.txt
python -m benchmarks.snow_speed PLAN
"""

import gc
import subprocess
import sys

import numpy as np

import whitecap
from benchmarks.common import DATA, WORK, full_size, print_table, timed_samples
from whitecap.arrays import Size, resize_mask, resize_photo
from whitecap.bundle import Bundle
from whitecap.datasets.sources import read_mask, read_photo
from whitecap.recipes import load_recipe
from whitecap.runtime.filters import Vocabulary

SIZE = Size(256, 192)
# Random weights paint no snow. The filter does all its work, but may not ask for more candidates.
LENIENT = "surface.max_candidates = 4\nfilter = {min_coverage = 0, min_obstacle_pixels = 1000000}"


def main(plan: str) -> None:
    (models, folder), rugd, recipe = full_size("snow"), whitecap.Dataset.open(DATA / "rugd"), load_recipe("snow")
    photo, mask = (
        resize_photo(read_photo(rugd.sources[0]), SIZE),
        resize_mask(read_mask(rugd.sources[0], rugd.classes), SIZE),
    )
    Bundle.open(folder).record_sizes([SIZE])
    (WORK / "lenient.toml").write_text(LENIENT)
    dataset = whitecap.Dataset([whitecap.Source("a", mask, photo)], rugd.classes)
    ours = timed_samples(folder, dataset, ["exact", plan], size=str(SIZE), recipe=WORK / "lenient.toml")
    seconds = {f"Whitecap, {name}": one.seconds for name, one in ours.items()}
    print(seconds, flush=True)
    gc.collect()

    region = np.isin(mask, [one.id for one in rugd.classes if one.phrase in ours["exact"].sample.details["ground"]])
    words = Vocabulary.of(rugd.classes.plus("snow", "ground"), recipe.filter.obstacles, None).words
    prompts = {"prompt": recipe.surface.prompt, "negative": recipe.surface.negative}
    np.savez(WORK / "task.npz", photo=photo, region=region, words=words, **prompts)
    for peer, python in (("diffusers", sys.executable), ("optimum", WORK / "optimum/bin/python")):
        command = [python, "-m", "benchmarks.snow_peer", peer, models, WORK / "task.npz"]
        printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        seconds[f"{peer} + transformers"] = float(printed.split()[-1])
        print(seconds, flush=True)
    baseline = seconds["diffusers + transformers"]
    print_table(["", "seconds", "speed"], [(name, f"{s:.1f}", f"{baseline / s:.2f}x") for name, s in seconds.items()])


if __name__ == "__main__":
    main(sys.argv[1])
