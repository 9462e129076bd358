"""The samples that a run makes from unlabelled frames."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

from whitecap.arrays import Size
from whitecap.datasets.frames import FrameIndex, Thumbnail, list_frames
from whitecap.datasets.records import Record
from whitecap.datasets.sources import Source, spread_photos
from whitecap.progress import Progress, silent, when_slow
from whitecap.runtime.job.deadline import Deadline
from whitecap.runtime.job.frame_ranking import FrameRanking, thumbnail_of
from whitecap.runtime.job.maker import SampleMaker
from whitecap.threads import in_parallel

MOST_LABELLED = 256  # photos that the frames are compared with
RANKING_SHARE = 0.5  # of a budget, after which picks are made from the frames that have been read
LEAST_LEFT = 0.5  # seconds of a budget, below which no frame is read
MOST_TRIES = 3  # frames for each sample that is wanted, where the head cannot read them


class FrameSlot(NamedTuple):
    source: Source
    turn: int  # 0 for its first sample
    size: Size


class Allowance(NamedTuple):
    """What one intake gets."""

    names: list[str]
    frames: int  # at most
    samples: int  # frames are used again until there are so many


class FrameQueue:
    """The first intake gets `quota` samples. A later one gets as many for each of its frames, or one, up to `quota`."""

    def __init__(self, folder: Path, out: Path | None, quota: int, maker: SampleMaker, deadline: Deadline) -> None:
        files, self._notes = list_frames(folder)
        self.index = FrameIndex(folder, files, out)
        self.progress: Progress = silent
        self._maker = maker
        self._deadline = deadline
        self._reading_left = RANKING_SHARE * deadline.left()  # seconds
        self._finished: dict[str, None] = {}  # the frames of earlier runs, in the order of their records
        self._outcomes: dict[str, bool] = {}  # whether the head could read it
        self._picked: set[str] = set()

        number, shards = maker.settings.shard_of
        self._allowances = []
        for names in self.index.intakes:
            # Shards take blocks of neighbours, so that near-duplicates mostly meet.
            own = names[(number - 1) * len(names) // shards : number * len(names) // shards]
            samples = math.ceil(quota * min(len(names) / len(self.index.intakes[0]), 1))
            self._allowances.append(Allowance(own, min(quota, len(own)), samples if own else 0))
        self.most = sum(max(one.frames, one.samples) for one in self._allowances)

    def note_outcome(self, record: Record, is_finished: bool = False) -> None:
        if record["variant"] == 0:
            self._outcomes[record["source"]] = not record.get("skipped") and record["status"] != "failed"
            if is_finished:
                self._finished[record["source"]] = None

    def slots(self) -> Iterator[FrameSlot | None]:
        """Those that are finished too. None says to ask again once the samples under way have ended."""
        self._picked.clear()
        for allowance in self._allowances:
            readable = yield from self._first_samples(allowance)
            present = [name for name in readable if self.index.is_present(name)]
            again = (self._slot(name, turn) for turn in count(1) for name in present) if present else iter(())
            share = len(present) / max(len(readable), 1)  # a frame that was deleted leaves no more to the others
            yield from islice(again, max(math.ceil(share * allowance.samples) - len(present), 0))

    def notes(self) -> list[str]:
        thumbnails = self.index.thumbnails
        total = sum(map(len, self.index.intakes))
        used = sum(self._outcomes.get(name, False) for name in self._picked)
        unreadable = sum(self._outcomes.get(name) is False for name in self._picked)
        notes = [f"Frames: {total} listed, {len(thumbnails)} ranked, {used} used, {unreadable} skipped as unreadable."]
        if not self._picked and thumbnails:
            notes.append("No frame differs from the labelled photos by more than a near-duplicate does.")
        if unusable := [name for name, thumbnail in thumbnails.items() if thumbnail is None]:
            notes.append(f"{len(unusable)} frames, such as {unusable[0]}, are damaged, too large or Whitecap's own.")
        return self._notes + notes

    def _first_samples(self, allowance: Allowance) -> Generator[FrameSlot | None, None, list[str]]:
        """One of each frame that is picked. Frames that the head cannot read are made up for. Returns the others."""
        picks = islice(self._picks(allowance), MOST_TRIES * allowance.frames)
        picked: list[str] = []
        readable: list[str] = []
        while True:
            before = len(picked)
            for name in islice(picks, max(allowance.frames - len(readable), 0)):
                picked.append(name)
                self._picked.add(name)
                yield self._slot(name, 0)
            if len(picked) == before:
                return readable
            while any(name not in self._outcomes for name in picked[before:]):
                yield None
            readable = [name for name in picked if self._outcomes[name]]

    def _picks(self, allowance: Allowance) -> Iterator[str]:
        """First those of earlier runs, so that a run goes on as an unbroken one would have."""
        own = set(allowance.names)
        earlier = [name for name in self._finished if name in own]
        yield from earlier
        others = [self._thumbnail(name) for name in sorted(self._picked - set(earlier))]
        used = [one for one in (*self._labelled, *others) if one]
        ranking = FrameRanking(self.index, self._maker.dataset, allowance.names, used, allowance.frames)
        for name in earlier:
            ranking.note_used(self._thumbnail(name))
        while True:
            began = time.monotonic()
            picked = ranking.pick(self._reading_test(began))
            self._reading_left -= time.monotonic() - began
            if picked is None:
                return
            yield picked

    def _reading_test(self, began: float) -> Callable[[int, int], bool]:
        progress = when_slow(self.progress)

        def may_read(done: int, total: int) -> bool:
            progress("Ranking frames", done, total)
            return time.monotonic() - began < self._reading_left and self._deadline.left() > LEAST_LEFT

        return may_read

    def _slot(self, name: str, turn: int) -> FrameSlot:
        thumbnail = self._thumbnail(name)
        return FrameSlot(self.index.source(name), turn, thumbnail.size if thumbnail else Size(1, 1))

    def _thumbnail(self, name: str) -> Thumbnail | None:
        """A folder that was merged from shards has records of frames that its index has not read."""
        if name not in self.index.thumbnails:
            self.index.add_thumbnail(name, thumbnail_of(self._maker.dataset, self.index.source(name)))
        return self.index.thumbnails[name]

    @cached_property
    def _labelled(self) -> Sequence[Thumbnail | None]:
        dataset = self._maker.dataset
        some = spread_photos(dataset.sources, MOST_LABELLED)
        return list(in_parallel(lambda source: thumbnail_of(dataset, source), some))
