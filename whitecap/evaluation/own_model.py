"""`evaluate --model`: scores a user's own segmenter, with no training."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from whitecap.arrays import Floats
from whitecap.datasets.classes import DRAWN_ROLES, ClassTable, LabelClass
from whitecap.datasets.dataset import Dataset
from whitecap.engines.own_model import OwnModel
from whitecap.errors import WhitecapError
from whitecap.evaluation.held_out import HeldOut
from whitecap.evaluation.pairs import Item, items_of, with_records
from whitecap.evaluation.result import Evaluation, verdict_on_model
from whitecap.evaluation.scoring import Counts, Table, estimates
from whitecap.imaging.fields import planes_of
from whitecap.progress import Progress, log
from whitecap.report.evaluation import write_evaluation

MOST_TEST_PAIRS = 500


def score_model(
    path: Path,
    test: Dataset,
    test_folder: Path | None,
    waters: Sequence[str],
    width: int,
    out: Path | None,
    progress: Progress,
) -> Evaluation:
    """Where `test_folder` is a run's output, its records give each sample's weather."""
    model = OwnModel(path, "--model")
    classes, warnings = _classes_of(model, test.ready_classes())
    for warning in warnings:
        log.warning("%s", warning)
    items = items_of(test, MOST_TEST_PAIRS, "--test")
    items = with_records(items, test_folder) if test_folder else items
    held_out = HeldOut(items, classes, waters, max(width, model.size.width), progress)

    def segment(photo: Image.Image) -> Floats:
        resized = np.asarray(photo.resize(model.size, Image.Resampling.BICUBIC))
        return np.asarray(model(planes_of(resized)[None] / 255)[0])

    outcome = held_out.outcome_of(segment, progress)
    results, _ = estimates(held_out.scorer, {path.name: [outcome.counts]}, held_out.sequences)
    by_weather = _by_weather(held_out, outcome.counts, items)
    method = [held_out.method(), f"The model sees them at {model.size}. Intervals are 95%, over the sequences."]
    if test.generated:
        method.append("The frames are generated. They show where the model is weak, and not how it does at sea.")
    verdict = verdict_on_model(results[path.name], by_weather)
    evaluation = Evaluation(results, {}, by_weather, verdict, method, warnings, test_pairs=len(items))
    if out is None:
        return evaluation
    worst = held_out.worst_frames({path.name: outcome})
    return replace(evaluation, page=write_evaluation(out, evaluation, worst, classes))


def _classes_of(model: OwnModel, test: ClassTable) -> tuple[list[LabelClass], list[str]]:
    """In the model's order, as the test set has them where it does. Also warnings."""
    tested = {one.key: one for one in test.with_role(*DRAWN_ROLES)}
    own = [LabelClass(index, name).completed() for index, name in enumerate(model.classes)]
    if len({one.key for one in own}) < len(own):
        raise WhitecapError(f"The model names a class twice: {', '.join(model.classes)}.")
    unknown = [one.name for key, one in tested.items() if key not in {one.key for one in own}]
    if len(unknown) == len(tested):
        raise WhitecapError(f"The test set shares no class name with the model ({', '.join(model.classes)}).")
    warnings = [f"The model has no class '{name}', so those pixels are left out of every measure." for name in unknown]
    return [tested.get(one.key, one) for one in own], warnings


def _by_weather(held_out: HeldOut, counts: Counts, items: Sequence[Item]) -> Table:
    table: Table = {}
    for weather in sorted({item.record.get("weather") or "" for item in items} - {""}):
        rows = [row for row, item in enumerate(items) if item.record.get("weather") == weather]
        sequences = [held_out.sequences[row] for row in rows]
        table |= estimates(held_out.scorer, {weather: [counts.of_frames(rows)]}, sequences)[0]
    return table
