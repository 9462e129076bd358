"""Whether test frames, or their neighbours, have reached a training set."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import PurePosixPath

from whitecap.datasets.dataset import Dataset
from whitecap.datasets.folder_names import place_of
from whitecap.datasets.frames import FRAME_PREFIX
from whitecap.datasets.sources import Source
from whitecap.errors import WhitecapError
from whitecap.evaluation.pairs import Item
from whitecap.progress import Progress, track, when_slow
from whitecap.runtime.checks.reference import folds_of, sequence_of
from whitecap.threads import in_parallel

FEWEST_SEQUENCES = 3
BLOCKS = 10  # of neighbouring frames, which stand in for sequences where the names tell too few apart
Digests = Mapping[str, str]  # by the sources' names
Used = tuple[str, str]  # a source's name and digest


def marks_of(name: str, digest: str) -> set[str]:
    """A pair is known by its photo's bytes, or by its mask's together with its file name."""
    mask, _, photo = digest.partition("-")
    return {f"{mask} {PurePosixPath(name).name}", photo} - {""}


def sequences_of(names: Sequence[str]) -> list[int]:
    sequences = [_sequence(name) for name in names]
    numbers = {sequence: number for number, sequence in enumerate(dict.fromkeys(sequences))}
    if len(numbers) < FEWEST_SEQUENCES:
        return folds_of([""] * len(names), BLOCKS)
    return [numbers[sequence] for sequence in sequences]


def digests_of(dataset: Dataset, progress: Progress) -> Digests:
    with closing(in_parallel(Source.digest, dataset.sources)) as digests:
        sources = track(dataset.sources, "Looking for leaks", when_slow(progress))
        return {source.name: digest for source, digest in zip(sources, digests, strict=True)}


def check_leaks(train: Digests, generated: Mapping[str, Sequence[Item]], test: Digests) -> list[str]:
    """Refuses test frames whose labels were trained on. Returns warnings of the milder leaks."""
    tested = {mark: name for name, digest in test.items() for mark in marks_of(name, digest)}
    labelled = {"--train": list(train.items())}
    unlabelled: list[Used] = []
    for folder, samples in generated.items():
        labelled[folder] = []
        for record in (sample.record for sample in samples):
            (unlabelled if "frame" in record else labelled[folder]).append((record["source"], record["source_digest"]))

    def tested_among(sources: Iterable[Used]) -> list[str]:
        return sorted({tested[mark] for source in sources for mark in marks_of(*source) if mark in tested})

    for where, sources in labelled.items():
        if leaks := tested_among(sources):
            raise WhitecapError(
                f"{len(leaks)} test frames, such as {leaks[0]}, are sources of {where}. "
                "That would flatter the result. Test on other recordings."
            )
    names = list(test)
    frames = [name.removeprefix(FRAME_PREFIX) for name, _ in unlabelled]
    as_frames = tested_among(unlabelled)
    found = {
        "were given to --frames": as_frames,
        "seem to be from a sequence that --frames drew on": sorted(set(_neighbours(names, frames)) - set(as_frames)),
        "seem to be from a training sequence": _neighbours(names, [n for one in labelled.values() for n, _ in one]),
    }
    return [
        f"{len(leaks)} test frames, such as {leaks[0]}, {what}. The result may not hold on other recordings."
        for what, leaks in found.items()
        if leaks
    ]


def _neighbours(names: Sequence[str], others: Sequence[str]) -> list[str]:
    """Those of `names` that share a sequence with `others`. Names that all give one sequence tell nothing."""
    used = set(map(_sequence, others))
    if len(used | set(map(_sequence, names))) < 2:
        return []
    return [name for name in names if _sequence(name) in used - {("",)}]


def _sequence(name: str) -> tuple[str, ...]:
    path = PurePosixPath(name)
    return *place_of(path.parent.parts), sequence_of(path.stem)
