"""`evaluate`: trains a segmenter with and without generated data, and tests each training on the same real frames."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from whitecap.arrays import Size
from whitecap.datasets.classes import DRAWN_ROLES, ClassTable, LabelClass
from whitecap.datasets.dataset import Dataset
from whitecap.errors import WhitecapError
from whitecap.evaluation.held_out import HeldOut, Outcome
from whitecap.evaluation.leaks import check_leaks, digests_of
from whitecap.evaluation.pairs import items_of, samples_in
from whitecap.evaluation.result import Evaluation, verdict_on
from whitecap.evaluation.scoring import Counts, Segmenter, estimates
from whitecap.evaluation.training_sets import TrainingSet, TrainingSets
from whitecap.progress import Progress, log
from whitecap.report.evaluation import write_evaluation

MOST_TEST_PAIRS = 200
TESTING = 0.1  # roughly its share of a training's time, for the progress bar


class Trainer(Protocol):
    description: str
    caveat: str

    def train(self, data: TrainingSet, seed: int, progress: Progress) -> Segmenter:
        """For the same number of steps, whatever the data."""

    def save(self, data: TrainingSet, seed: int, arm: str) -> Path | None:
        """Writes a finished training's model, if there is one to keep."""


def run_experiment(
    new_trainer: Callable[[Sequence[str], Size], Trainer],
    train: Dataset,
    folders: Sequence[Path],
    test: Dataset,
    waters: Sequence[str],
    pairs: int,
    seeds: int,
    width: int,
    out: Path | None,
    progress: Progress,
) -> Evaluation:
    """`new_trainer` gets the names of the classes, and the test frames' usual size."""
    generated = {str(folder): samples_in(folder) for folder in folders}
    digests = digests_of(train, progress)
    warnings = check_leaks(digests, generated, digests_of(test, progress))
    for warning in warnings:
        log.warning("%s", warning)
    tables = [train.ready_classes(), *(samples[0].dataset.ready_classes() for samples in generated.values() if samples)]
    classes = _trained_classes(tables, test.ready_classes())
    training_sets = TrainingSets(train, digests, generated, pairs)
    by_seed = [training_sets.for_seed(seed) for seed in range(seeds)]
    held_out = HeldOut(items_of(test, MOST_TEST_PAIRS, "--test"), classes, waters, width, progress)
    trainer = new_trainer([one.key for one in classes], held_out.usual_size)

    counts: dict[str, list[Counts]] = {arm: [] for arm in by_seed[0]}
    first_outcomes: dict[str, Outcome] = {}
    models = {}
    jobs = [(seed, arm, data) for seed, arms in enumerate(by_seed) for arm, data in arms.items()]
    for done, (seed, arm, data) in enumerate(jobs):
        segmenter = trainer.train(data, seed, _part_of(progress, done, 1 - TESTING, len(jobs)))
        outcome = held_out.outcome_of(segmenter, _part_of(progress, done + 1 - TESTING, TESTING, len(jobs)))
        counts[arm].append(outcome.counts)
        first_outcomes.setdefault(arm, outcome)
        if out and seed == 0 and (path := trainer.save(data, seed, arm)):
            models[arm] = path

    results, changes = estimates(held_out.scorer, counts, held_out.sequences)
    method = [
        f"The segmenter is {trainer.description}.",
        f"Every training had the same {training_sets.real_count} real pairs, and the same augmentation.",
        *_sample_counts(by_seed[0]),
        held_out.method(),
        f"Intervals are 95%, over those sequences and {seeds} seeds.",
        *filter(None, [trainer.caveat]),
    ]
    verdict = [verdict_on(arm, change) for arm, change in changes.items()]
    sizes = training_sets.real_count, len(held_out.items), seeds
    evaluation = Evaluation(results, changes, {}, verdict, method, warnings, *sizes, models)
    if out is None:
        return evaluation
    return replace(evaluation, page=write_evaluation(out, evaluation, held_out.worst_frames(first_outcomes), classes))


def _trained_classes(tables: Sequence[ClassTable], test: ClassTable) -> list[LabelClass]:
    classes = {one.key: one for table in tables for one in table.with_role(*DRAWN_ROLES)}
    if not {one.key for one in test} & set(classes):
        raise WhitecapError(f"The test set shares no class name with the training sets ({', '.join(classes)}).")
    return list(classes.values())


def _part_of(progress: Progress, before: float, size: float, trainings: int) -> Progress:
    return lambda stage, done, total: progress("Training and testing", before + size * done / total, trainings)


def _sample_counts(arms: Mapping[str, TrainingSet]) -> list[str]:
    sentences = []
    for arm, data in arms.items():
        from_frames = sum("frame" in item.record for item in data.added)
        if data.added:
            sentence = f"{arm.removeprefix('+ ')} offered {len(data.added) - from_frames} samples of those pairs"
            sentences.append(sentence + (f", and {from_frames} of frames." if from_frames else "."))
    return sentences
