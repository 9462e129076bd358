"""Gives each class to a judge, and turns the judges' findings into a verdict on one picture."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy.special import expit

from whitecap.arrays import Mask, Photo, Region, Size, resize_mask
from whitecap.bundle.manifest import Bundle
from whitecap.datasets.classes import ClassTable, LabelClass
from whitecap.datasets.dataset import Dataset
from whitecap.engines.networks import Networks, Runner
from whitecap.errors import WhitecapError
from whitecap.progress import Progress
from whitecap.recipes.schema import Check
from whitecap.runtime.checks.calibration import FEWEST_PAIRS, FittedHead, cached_head, head_path, well_seen
from whitecap.runtime.checks.comparison import Findings, Label, Look, Prediction, review
from whitecap.runtime.checks.features import CHECKER, WHOLE, Window, view
from whitecap.runtime.checks.reference import reference_pairs
from whitecap.runtime.checks.segmenters import Filter
from whitecap.runtime.generate.composite import DRAWN_ROLES


def require_a_judge(judges: Mapping[str, str], way_out: str = "") -> None:
    if set(judges.values()) <= {"none"}:
        raise WhitecapError(
            "Nothing can check these labels. That takes a bundle with a filter, or one with a checker "
            f"and at least {FEWEST_PAIRS} real photos that show the classes. {way_out}".strip()
        )


@dataclass(frozen=True)
class Checked:
    fault: str | None
    doubtful: Region  # confidently contradicted, or of a class that no judge knows
    unverified: Region  # the boxes of objects too small to verify
    findings: list[Findings]  # each judge's, the head's first

    def scores(self) -> dict[str, float]:
        known = [one.agreement for one in self.findings if one.agreement is not None]
        agreement = {"agreement": round(known[0], 4)} if known else {}
        return agreement | {"ignored": round(float(self.doubtful.mean()), 4)}

    def applied_to(self, label: Mask, ignore_id: int) -> Mask:
        return np.where(self.doubtful | self.unverified, np.uint8(ignore_id), label)


class WordJudge:
    """The open-vocabulary filter as a judge. With no real pairs to set limits on, it goes by even odds."""

    def __init__(self, filter: Filter, classes: Sequence[LabelClass]) -> None:
        self.filter = filter
        self.limits = {"layout": 0.15, "lost": 0.5, "invented": 0.5}
        vocabulary, words_of = filter.vocabulary, dict[str, list[int]]()
        for one in classes:  # any obstacle word speaks for any object: what matters is that something is there
            own = [index for index, word in enumerate(vocabulary.words) if word == one.phrase]
            if words := own + vocabulary.obstacle_indices * (one.role == "object"):
                words_of[one.key] = words
        self.names, self._words = tuple(words_of), list(words_of.values())

    def look_at(self, run: Runner, picture: Image.Image) -> Look:
        def look(window: Window | None) -> Prediction:
            segmenter = self.filter.segmenter
            scores = expit(segmenter.log_odds(np.asarray(view(picture, window, segmenter.tile))))
            by_class = np.stack([scores[words].max(0) for words in self._words]) + 1e-6
            obstacle = scores[self.filter.vocabulary.obstacle_indices].max(0, initial=0)
            other = np.delete(scores, self.filter.vocabulary.obstacle_indices, axis=0).max(0, initial=0)
            return Prediction(by_class / by_class.sum(0), obstacle / (obstacle + other + 1e-6))

        return look


class Checker:
    """Choosing the judges needs no engine. `start` fits the head, or finds it cached."""

    def __init__(
        self, bundle: Bundle, table: ClassTable, reference: Dataset, settings: Check, words: Sequence[str] | None
    ) -> None:
        """`words` are the filter's obstacle words, or None to do without the filter."""
        self._bundle, self._table, self._reference = bundle, table, reference
        known = reference.ready_classes()
        self._pairs = []
        if any(graph.name == CHECKER for graph in bundle.manifest.graphs):
            count = settings.reference_pairs
            self._pairs = reference_pairs(reference, count, lambda pairs: head_path(bundle, pairs, known).exists())
        self.head_classes = well_seen(self._pairs, known)
        drawn = table.with_role(*DRAWN_ROLES)
        self._words: WordJudge | None = None
        if words is not None and bundle.manifest.filter and any(one.key not in self.head_classes for one in drawn):
            judge = WordJudge(Filter(bundle, table, words), drawn)
            self._words = judge if len(judge.names) > 1 else None
        self._judges: list[FittedHead | WordJudge] = []

    def judges(self) -> dict[str, str]:
        """For each class that is drawn: "head", "filter" or "none"."""
        by_words = self._words.names if self._words else ()
        return {
            one.name: "head" if one.key in self.head_classes else "filter" if one.key in by_words else "none"
            for one in self._table.with_role(*DRAWN_ROLES)
        }

    def start(self, networks: Networks, progress: Progress) -> None:
        self._networks, self._judges = networks, []
        if self.head_classes:
            networks.load([CHECKER])
            path = head_path(self._bundle, self._pairs, self._reference.ready_classes())
            self._judges.append(cached_head(networks, path, self._reference, self._pairs, progress))
        if self._words:
            networks.load(self._words.filter.start(networks))
            self._judges.append(self._words)

    def __call__(self, image: Photo, mask: Mask, changed: Region) -> Checked:
        picture, waiting = Image.fromarray(image), changed & self._table.where(mask, *DRAWN_ROLES)
        disputed, unverified = (np.zeros(WHOLE[::-1], bool) for _ in range(2))
        faults, all_findings = [], []
        for judge in self._judges:
            own = waiting & np.isin(mask, [one.id for one in self._table if one.key in judge.names])
            if not own.any():
                continue
            waiting, label = waiting & ~own, Label.of(mask, own, self._table, judge.names)
            findings = review(judge.look_at(self._networks, picture), label)
            faults += [doubt.reason for kind, doubt in findings.doubts.items() if doubt.strength > judge.limits[kind]]
            all_findings.append(findings)
            disputed |= findings.disputed
            for box in label.unverified:
                unverified[box] = True

        def in_picture(region: Region) -> Region:
            return (resize_mask(region.view(np.uint8), Size.of(mask)) > 0) & changed

        return Checked(next(iter(faults), None), in_picture(disputed) | waiting, in_picture(unverified), all_findings)
