"""What the benchmarks share: data, full-size bundles, timing and tables."""

import os
import platform
import re
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import constants

import whitecap
from starter_training.seascapes import is_held_out
from support import checkpoints
from whitecap.bundle.manifest import Bundle
from whitecap.datasets.stats import survey
from whitecap.progress import silent
from whitecap.runtime.diffusion.plans import Plan, plan_named
from whitecap.runtime.job.maker import SampleMaker
from whitecap.runtime.job.settings import Settings
from whitecap.runtime.pipeline import Pace

DATA = Path("../shared/data")
WORK = Path("work")


def lars() -> whitecap.Dataset:
    return whitecap.Dataset.open(DATA / "lars/val")


def held_out_mastr() -> tuple[whitecap.Dataset, whitecap.Dataset]:
    """The recordings that the starter was trained on, and the others."""
    dataset = whitecap.Dataset.open(DATA / "mastr1325-256", split="all")
    trained, held_out = ([s for s in dataset.sources if is_held_out(s.mask.stem) == held] for held in (False, True))
    return whitecap.Dataset(trained, dataset.classes), whitecap.Dataset(held_out, dataset.classes)


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


class Timed(NamedTuple):
    sample: whitecap.Sample
    seconds: float
    outside: float  # seconds of those that were not spent in an engine


def timed_samples(folder: Path, dataset: whitecap.Dataset, plans: list[str], **options: Any) -> dict[str, Timed]:
    """The first source's sample on each plan, from reading it to its pixels, after a warm-up of one step."""
    maker = SampleMaker(Bundle.open(folder), dataset, Settings(engine="cpu", **options))
    (source,), results = survey(dataset, dataset.sources[:1]), {}

    def make(plan: Plan) -> whitecap.Sample:
        return maker.make([maker.order(source, 0, 0)], plan, 1, Pace())[0]

    for name, plan in zip(plans, map(plan_named, plans), strict=True):
        maker.start(plan, 1, silent)
        make(plan.model_copy(update={"steps": 1}))
        maker.networks.seconds.clear()
        seconds, sample = timed(lambda plan=plan: make(plan))
        results[name] = Timed(sample, seconds, seconds - sum(maker.networks.seconds.values()))
    return results


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for line in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(map(str, line))} |")
    name = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    print(f"\nCPU: {name[1] if name else platform.machine()}, {os.cpu_count()} cores", flush=True)


def bundle(name: str, recipe: str, **options: Any) -> Path:
    """Exported on first use, and kept under work/."""
    if not (WORK / name).exists():
        whitecap.export(recipe, WORK / name, **options)
    return WORK / name


def full_size(recipe: str) -> tuple[Path, Path]:
    """Checkpoints of the published sizes with random weights, and their bundle."""
    models = {"marine": checkpoints.full_marine, "snow": checkpoints.full_snow}[recipe](WORK / "full" / recipe)
    parts = {"base": models / "base", "filter": checkpoints.full_clipseg(WORK / "full/snow") / "filter"}
    parts |= {"decoder": checkpoints.full_decoder(WORK / "full/decoder")}
    parts |= {"controlnet": models / "controlnet"} if recipe == "marine" else {}
    parts["checker"] = not constants.HF_HUB_OFFLINE  # the races can do without
    return models, bundle(f"full/{recipe}-bundle", recipe, **parts)
