"""How well the marine starter follows masks with each conditioner, and how fast.

    python -m starter_training conditioners
    python -m benchmarks.conditioners

The judge is `starter_marine`'s ridge regression on DINOv2, which is neither the reward's segmenter nor the check.
"""

import statistics
from pathlib import Path

import whitecap
from benchmarks.common import print_table
from benchmarks.starter_marine import MASKS, measure, ridge_reader, with_interval
from benchmarks.trainings import starter
from support.bundles import WORK, bundle
from support.data import held_out_mastr, lars
from whitecap.datasets.sources import spread
from whitecap.recipes import STARTERS

BASELINE = "ControlNet, without the reward"
FOLDERS = {
    BASELINE: WORK / "starter/controlnet-plain",
    "ControlNet, with the reward": STARTERS / "marine-controlnet",
    "T2I-Adapter": WORK / "starter/adapter",
}


def seconds_each(bundles: dict[str, Path], dataset: whitecap.Dataset) -> dict[str, float]:
    """They take turns, with one sample at a time."""
    masks = whitecap.Dataset([whitecap.Source(one.name, one.mask) for one in dataset.sources[:3]], dataset.classes)
    seconds: dict[str, list[float]] = {name: [] for name in bundles}
    for name in [*bundles] * 5:
        seconds[name] += [sample.seconds for sample in whitecap.run(bundles[name], masks, filter=False, latency="1h")]
    return {name: statistics.median(values) for name, values in seconds.items()}


def main() -> None:
    trained, held_out = held_out_mastr()
    read = ridge_reader(starter(), trained)
    tests = [(spread(held_out.sources, MASKS), held_out.ready_classes()), (lars().sources, lars().classes)]
    counts, bundles = {}, {}
    for name, folder in FOLDERS.items():
        options = {"starter": True, "controlnet": folder, "checker": False, "decoder": False}
        exported = bundle(f"conditioners/{folder.name}", "marine-paper", **options)
        counts[name] = [measure(exported, sources, table, read, "", 1)["counts"] for sources, table in tests]
        bundles[name] = exported
        print(name, *map(with_interval, counts[name]), flush=True)
    seconds = seconds_each(bundles, lars())
    rows = []
    for name, results in counts.items():
        pairs = zip(results, counts[BASELINE], strict=True)
        cells = [cell for own, baseline in pairs for cell in (with_interval(own), with_interval(own, baseline))]
        rows.append([name, *cells, f"{seconds[name]:.2f}"])
    against = "against no reward"
    print_table(["conditioner", "mIoU, MaSTr1325", against, "mIoU, LaRS", against, "seconds"], rows)


if __name__ == "__main__":
    main()
