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

BASELINE = "ControlNet, further steps without the reward"
FOLDERS = {
    "the starter's ControlNet": None,
    BASELINE: WORK / "starter/controlnet-plain",
    "ControlNet, as many with the reward": WORK / "starter/controlnet-reward",
    "T2I-Adapter": WORK / "starter/adapter",
}


def seconds_each(folder: Path, dataset: whitecap.Dataset) -> float:
    masks = whitecap.Dataset([whitecap.Source(one.name, one.mask) for one in dataset.sources[:8]], dataset.classes)
    return statistics.median(sample.seconds for sample in whitecap.run(folder, masks, filter=False, latency="1h"))


def main() -> None:
    trained, held_out = held_out_mastr()
    read = ridge_reader(starter(), trained)
    tests = [(spread(held_out.sources, MASKS), held_out.ready_classes()), (lars().sources, lars().classes)]
    counts, seconds = {}, {}
    for name, folder in FOLDERS.items():
        options = {"starter": True, "controlnet": folder, "checker": False, "decoder": False}
        exported = bundle(f"conditioners/{folder.name if folder else 'starter'}", "marine-paper", **options)
        counts[name] = [measure(exported, sources, table, read, "", 1)["counts"] for sources, table in tests]
        seconds[name] = seconds_each(exported, lars())
        print(name, *map(with_interval, counts[name]), flush=True)
    rows = []
    for name, results in counts.items():
        pairs = zip(results, counts[BASELINE], strict=True)
        cells = [cell for own, baseline in pairs for cell in (with_interval(own), with_interval(own, baseline))]
        rows.append([name, *cells, f"{seconds[name]:.2f}"])
    against = "against no reward"
    print_table(["conditioner", "mIoU, MaSTr1325", against, "mIoU, LaRS", against, "seconds"], rows)


if __name__ == "__main__":
    main()
