"""One full-size marine sample, by Whitecap and by its peers, in one run.

    python -m benchmarks.marine_speed EXPERT_STEPS PLAN...

EXPERT_STEPS, such as 4,10, come from `benchmarks.expert`, and the plans from `benchmarks.tuning`.
Loading and a warm-up are outside the times, for every contender.
"""

import gc
import sys
from functools import partial

import whitecap
from benchmarks import expert
from benchmarks.common import print_table, timed, timed_samples
from support import references
from support.bundles import WORK, full_size
from support.data import DATA
from support.tools import psnr, read_mask, read_photo
from whitecap.bundle.engines import open_networks
from whitecap.bundle.manifest import Bundle
from whitecap.datasets.stats import StatsReader
from whitecap.progress import silent
from whitecap.runtime.checks.checker import Checker


def check_seconds(folder: object, dataset: whitecap.Dataset) -> float:
    """The mean for a real pair. Random weights draw nothing that a judge could look at closely."""
    opened, table = Bundle.open(folder), dataset.ready_classes()
    checker = Checker(opened, open_networks(opened, "cpu"), opened.manifest.recipe, table, StatsReader(dataset))
    checker.start(silent)
    pairs = [(read_photo(source), read_mask(source, table)) for source in dataset.sources]
    return timed(lambda: [checker.check(photo, mask, mask >= 0) for photo, mask in pairs])[0] / len(pairs)


def main(expert_steps: list[int], plans: list[str]) -> None:
    (models, folder), dataset = full_size("marine"), whitecap.Dataset.open(DATA / "mastr1325-layout")
    alone = whitecap.Dataset([whitecap.Source("a", dataset.sources[0].mask)], dataset.classes)
    ours = timed_samples(folder, alone, ["exact", *plans], filter=False)
    sample, seconds = ours["exact"].sample, {f"Whitecap, {name}": one.seconds for name, one in ours.items()}
    checking = check_seconds(folder, dataset)
    print(f"{seconds}\nPython outside the engines: {1000 * ours['exact'].outside / 20:.1f} ms a step")
    print(f"The check: {checking:.2f} s, {checking / ours['exact'].seconds:.1%} of an exact sample", flush=True)
    gc.collect()

    pipe, task = (
        references.controlnet_pipeline(models / "base", models / "controlnet"),
        (sample.condition, sample.prompt, sample.seed),
    )
    references.algorithm_2(pipe, *task, steps=1)
    baseline, (image, _) = timed(lambda: references.algorithm_2(pipe, *task))
    seconds["Algorithm 2 on diffusers"] = baseline
    print(f"{baseline:.1f} s. exact, from fp16 weights, against it: {psnr(sample.image, image):.1f} dB", flush=True)

    helper = expert.deep_cache(expert.assemble(pipe, WORK / "full/decoder"))
    expert.picture(pipe, sample, 1)
    for steps in expert_steps:
        name = f"DeepCache + DPM-Solver++ + TAESD, {steps} steps"
        seconds[name], _ = timed(partial(expert.picture, pipe, sample, steps))
    helper.disable()
    print(seconds, flush=True)
    make, precision = expert.on_openvino(pipe, sample)
    make(1)
    for steps in expert_steps:
        seconds[f"OpenVINO ({precision}) + DPM-Solver++ + TAESD, {steps} steps"], _ = timed(partial(make, steps))
    print_table(["", "seconds", "speed"], [(name, f"{s:.1f}", f"{baseline / s:.2f}x") for name, s in seconds.items()])


if __name__ == "__main__":
    main([*map(int, sys.argv[1].split(","))], sys.argv[2:])
