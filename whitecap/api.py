"""Each command as a Python call."""

import re
from collections import Counter
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from whitecap.arrays import Size
from whitecap.bundle.build import Build, Builder
from whitecap.bundle.engines import build_missing, open_networks
from whitecap.bundle.manifest import Bundle
from whitecap.datasets.class_files import classes_csv
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.inspection import Inspection, inspect_dataset
from whitecap.datasets.merging import merge_shards
from whitecap.engines.graph import Precision
from whitecap.errors import Finding, WhitecapError
from whitecap.evaluation.check import Check
from whitecap.evaluation.experiment import MOST_TEST_PAIRS, POOL, Evaluation, Pairs, refuse_leaks, run_experiment
from whitecap.evaluation.tuner import Tuner
from whitecap.files import write_whole
from whitecap.progress import Progress, silent
from whitecap.recipes import for_starter, load_recipe, revise
from whitecap.recipes.schema import GenerateRecipe, Models, Recipe
from whitecap.report.page import write_report
from whitecap.report.previews import merge_previews
from whitecap.runtime.diffusion.plans import Plan, plan_named
from whitecap.runtime.job.run import Run
from whitecap.runtime.job.settings import Settings
from whitecap.runtime.job.tuning import Tuning

Where = str | Path


def export(
    recipe: Where,
    out: Where,
    *,
    sizes: Sequence[str] = (),
    base: Where | None = None,
    controlnet: Where | None = None,
    lora: Where | None = None,
    filter: Where | bool = True,
    checker: Where | bool = True,
    decoder: Where | bool = True,
    starter: bool = False,
    precision: Precision = "fp16",
    progress: Progress = silent,
) -> Bundle:
    """Turn a recipe's checkpoints into a bundle. `filter`, `checker` and `decoder` may be False, for none."""
    if precision not in ("fp16", "fp32"):
        raise WhitecapError(f"The precision is fp16 or fp32, not {precision}.")
    loaded, models = _recipe(
        recipe,
        starter,
        sizes,
        base=base,
        controlnet=controlnet,
        lora=lora,
        filter=filter,
        checker=checker,
        decoder=decoder,
    )
    _require_torch("export")
    from whitecap.exporter.bundling import export_bundle

    return export_bundle(loaded, models, Path(out), precision, progress)


def finetune(
    recipe: Where,
    dataset: Where | Dataset,
    out: Where,
    *,
    size: str | None = None,
    base: Where | None = None,
    controlnet: Where | None = None,
    starter: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> dict[int, float]:
    """Train a ControlNet on a dataset's pairs. Returns the held-out loss by step.

    `options` are the fields of `Training`.
    """
    loaded, models = _recipe(recipe, starter, [size] if size else [], base=base, controlnet=controlnet)
    if not isinstance(loaded, GenerateRecipe):
        raise WhitecapError(f"The recipe {recipe} has no ControlNet to fine-tune. Use marine, or one like it.")
    opened = _dataset(dataset).real()
    _require_torch("finetune")
    from whitecap.training.controlnet import Training, finetune_controlnet

    return finetune_controlnet(loaded, models, opened, Path(out), Training(**options), progress)


def inspect(dataset: Where | Dataset, out: Where | None = None, *, progress: Progress = silent) -> Inspection:
    """Read every mask. With `out`, write a class table that lists every value found."""
    if out is not None and Path(out).exists():
        raise WhitecapError(f"{out} exists, and may hold your edits. Choose another name, or delete it first.")
    inspection = inspect_dataset(_dataset(dataset, "all"), progress)
    if out is not None:
        write_whole(Path(out), classes_csv(inspection.classes).encode())
    return inspection


def build(
    bundle: Where,
    *,
    engine: str = "auto",
    target: str | None = None,
    sizes: Sequence[str] = (),
    batch_size: int = 1,
    max_memory: str | None = None,
    int8: bool = False,
    progress: Progress = silent,
) -> Build:
    """Make a bundle ready for this device, or with `target` for another, and verify what can be."""
    wanted, workspace = [*map(Size.parse, sizes)], _bytes(max_memory) if max_memory else None
    batch_size, opened = Settings(batch_size=batch_size).batch_size or 1, Bundle.open(bundle)
    order = Builder(opened, wanted or opened.built_sizes(), batch_size, workspace, int8)
    if target and engine not in ("auto", "tensorrt"):
        raise WhitecapError(f"--target is for --engine tensorrt. The {engine} engine needs no building ahead.")
    result = order.for_target(target, progress) if target else order.here(engine, progress)
    opened.record_sizes(wanted)
    return result


def run(
    bundle: Where, dataset: Where | Dataset, out: Where | None = None, *, progress: Progress = silent, **options: Any
) -> Run:
    """A lazy iterator of samples. With `out`, all are on the disk once it ends or is closed.

    `options` are the fields of `Settings`.
    """
    settings, opened = Settings(**options), _dataset(dataset).real()
    return Run(Bundle.open(bundle), opened, None if out is None else Path(out), settings, progress)


def merge(shards: Sequence[Where], out: Where, *, progress: Progress = silent) -> Counter[str]:
    """Copy the shards' samples into one output folder. Returns how many of each status it holds."""
    statuses = merge_shards([*map(Path, shards)], Path(out), progress)
    merge_previews([*map(Path, shards)], Path(out))
    write_report(Path(out))
    return statuses


def doctor(bundle: Where | None = None) -> list[Finding]:
    """Examine this machine, run a small graph on each engine, and say whether `bundle` fits."""
    from whitecap.bundle.doctor import examine_bundle
    from whitecap.engines.diagnosis import examine_machine, try_engines  # onnx would double other commands' start-up

    engines, chosen = try_engines()
    return [*examine_machine(), *engines, *(examine_bundle(Bundle.open(bundle), chosen) if bundle and chosen else [])]


def tune(
    bundle: Where,
    dataset: Where | Dataset,
    *,
    time_limit: str | float = "30m",
    plans: Sequence[str | Plan] = (),
    baseline: Where | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Tuning:
    """Find the fastest plan that is no worse than `exact`, and store it as `run`'s default.

    `baseline` is another bundle to take `exact` from, such as this one without its few-step LoRA.
    `options` are `engine`, `size`, `recipe`, `steps` and `seed`, as for `run`.
    """
    settings, candidates = Settings(budget=time_limit, **options), [*map(plan_named, plans)]
    standard = Bundle.open(baseline) if baseline else None
    return Tuner(Bundle.open(bundle), standard, _dataset(dataset).real(), settings, progress).tune(candidates)


def check(
    bundle: Where,
    dataset: Where | Dataset,
    reference: Where | Dataset,
    *,
    engine: str = "auto",
    progress: Progress = silent,
) -> Check:
    """A lazy iterator of each pair's score, by a head that is fitted on the real pairs of `reference`."""
    return Check(Bundle.open(bundle), _dataset(dataset, "all"), _dataset(reference).real(), engine, progress)


def evaluate(
    bundle: Where,
    train: Where | Dataset,
    generated: Sequence[Where],
    test: Where | Dataset,
    *,
    pairs: int = 40,
    seeds: int = 5,
    engine: str = "auto",
    progress: Progress = silent,
) -> Evaluation:
    """Train a proxy segmenter with and without each of the `generated` output folders, and test it."""
    if pairs < 1 or seeds < 2:
        raise WhitecapError("An evaluation needs at least one pair, and two seeds for its intervals.")
    opened, train, test = Bundle.open(bundle), _dataset(train).real(), _dataset(test, "all").real()
    if not opened.manifest.models.checker:
        raise WhitecapError(f"{bundle} has no checker, whose features an evaluation uses. Export it with one.")
    refuse_leaks(train, [*map(Path, generated)], test)
    real, held_out = Pairs.of(train, POOL * pairs, "--train"), Pairs.of(test, MOST_TEST_PAIRS, "--test")
    added = {str(folder): Pairs.of(Dataset.open(folder), POOL * pairs, str(folder)) for folder in generated}
    networks = open_networks(opened, engine)
    build_missing(opened, networks, opened.default_sizes, 1, progress)
    return run_experiment(networks, real, added, held_out, pairs, seeds, progress)


def _dataset(dataset: Where | Dataset, split: str | None = None) -> Dataset:
    return dataset if isinstance(dataset, Dataset) else Dataset.open(dataset, split=split)


def _recipe(name: Where, starter: bool, sizes: Sequence[str], **given: Where | bool | None) -> tuple[Recipe, Models]:
    """The recipe, and the models to use for it. In `given`, None and True keep the recipe's."""
    recipe = for_starter(load_recipe(name)) if starter else load_recipe(name)
    if sizes:
        recipe = revise(recipe, {"sizes": list(dict.fromkeys(sizes))}, "--size")
    changes = {key: str(model) if model else None for key, model in given.items() if model not in (None, True)}
    return recipe, recipe.models.model_copy(update=changes)


def _require_torch(command: str) -> None:
    if missing := [name for name in ("torch", "diffusers", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise WhitecapError(f'`{command}` needs {", ".join(missing)}. Install them with: pip install ".[export,cpu]"')


def _bytes(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)\s*([MG])i?B?", text.strip(), re.IGNORECASE)):
        raise WhitecapError(f"'{text}' is not an amount of memory. Write it as 4G or 512M.")
    return int(float(match[1]) * {"M": 1 << 20, "G": 1 << 30}[match[2].upper()])
