"""One full-size marine sample, by Whitecap and by its peers, in one run.

    python -m benchmarks.marine_speed PLAN EXPERT_STEPS

PLAN is the one that `benchmarks.tuning` confirms, and EXPERT_STEPS comes from `benchmarks.expert`.
Loading and a warm-up are outside the times, for every contender.
"""

import gc
import sys

import whitecap
from benchmarks import expert
from benchmarks.common import DATA, WORK, full_size, print_table, timed, timed_samples
from tests import references
from tests.tools import psnr
from whitecap.bundle import Bundle
from whitecap.datasets.sources import read_mask, read_photo
from whitecap.progress import silent
from whitecap.runtime.building import open_networks
from whitecap.runtime.check.checker import Checker


def check_seconds(folder: object, dataset: whitecap.Dataset) -> float:
    """The mean for a real pair. Random weights draw nothing that a judge could look at closely."""
    opened, table = Bundle.open(folder), dataset.ready_classes()
    checker = Checker(opened, table, dataset, opened.manifest.recipe.check, None)
    checker.start(open_networks(opened, "cpu"), silent)
    pairs = [(read_photo(source), read_mask(source, table)) for source in dataset.sources]
    return timed(lambda: [checker(photo, mask, mask >= 0) for photo, mask in pairs])[0] / len(pairs)


def main(plan: str, expert_steps: int) -> None:
    (models, folder), dataset = full_size("marine"), whitecap.Dataset.open(DATA / "mastr1325-layout")
    alone = whitecap.Dataset([whitecap.Source("a", dataset.sources[0].mask)], dataset.classes)
    ours = timed_samples(folder, alone, ["exact", plan], filter=False)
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
    seconds[f"DeepCache + DPM-Solver++ + TAESD, {expert_steps} steps"] = timed(
        lambda: expert.picture(pipe, sample, expert_steps)
    )[0]
    helper.disable()
    print(seconds, flush=True)
    make, precision = expert.on_openvino(pipe, sample)
    make(1)
    seconds[f"OpenVINO ({precision}) + DPM-Solver++ + TAESD, {expert_steps} steps"] = timed(lambda: make(expert_steps))[
        0
    ]
    print_table(["", "seconds", "speed"], [(name, f"{s:.1f}", f"{baseline / s:.2f}x") for name, s in seconds.items()])


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
