"""The samples that a run still has to make, in order."""

import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from whitecap.arrays import Size
from whitecap.datasets.frames import FRAME_PREFIX
from whitecap.datasets.masks import UnknownLabelError
from whitecap.datasets.records import Record
from whitecap.datasets.sources import Source
from whitecap.datasets.stats import SourceStats, most_useful_first
from whitecap.errors import WhitecapError
from whitecap.progress import Progress, silent, when_slow
from whitecap.runtime.job.deadline import SLOWDOWN, Deadline
from whitecap.runtime.job.frame_queue import FrameQueue
from whitecap.runtime.job.maker import SampleMaker
from whitecap.runtime.job.weather_mix import WeatherBalance, WeatherPlan, in_turns, shares_among
from whitecap.threads import in_parallel

WINDOW = 256  # sources that are read and ordered together, so that a large dataset starts as soon as a small one
READING_SHARE = 0.1  # of the time that is left, after which a window ends early
AHEAD = 8  # samples
FEWEST_AHEAD = 4  # batches


class Slot(NamedTuple):
    """One sample to make."""

    source: Source
    variant: int
    weather: str | None = None


Batch = list[Slot]


def batches_ahead(batch_size: int) -> int:
    """How many may be begun before the oldest has ended. More keep the threads busy, and fewer hold the weather mix."""
    return max(AHEAD // batch_size, FEWEST_AHEAD)


class WorkQueue:
    def __init__(
        self, sources: Sequence[Source], maker: SampleMaker, deadline: Deadline, out: Path | None = None
    ) -> None:
        if len({source.name for source in sources}) < len(sources):
            raise WhitecapError("Each source needs a name of its own.")
        self._sources = sources
        self._maker = maker
        self._deadline = deadline
        self._count = maker.settings.count
        self._windows: dict[int, list[SourceStats]] = {}  # by the index of their first source
        self._done: set[tuple[str, int]] = set()
        self._outcomes: dict[tuple[str, int], tuple[str | None, bool]] = {}  # the weather, and whether it was kept
        self._digests: dict[str, str] = {}  # of the sources of finished samples
        self._first_mask_seconds = 0.0  # of the last window
        settings = maker.settings
        self.labelled_total = len(sources) * self._count
        self._frame_quota = round(self.labelled_total * maker.frame_share / (1 - maker.frame_share))
        self.frames = FrameQueue(settings.frames, out, self._frame_quota, maker, deadline) if settings.frames else None
        # Near-duplicates and unreadable frames are found on the way, so at first their number is an estimate.
        self._frames_left = self.frames.most if self.frames else 0
        self.total = self.left = self.labelled_total + self._frames_left

        self._is_mix_asked = bool(settings.asked_weathers)
        self.weather_shares = shares_among(maker.pipeline.weathers, settings.asked_weathers)
        planned = maker.dataset.sources[: settings.limit if self._is_mix_asked else None]
        self._weather_plan = WeatherPlan(self.weather_shares, planned, settings.seed)

    def mark_done(self, finished: Iterable[Record]) -> None:
        for record in finished:
            self._done.add((record["source"], record["variant"]))
            self._digests[record["source"]] = record["source_digest"]
            self.note_outcome(record, is_finished=True)
        names = {source.name for source in self._sources} if self._done else set()
        labelled = sum(name in names and variant < self._count for name, variant in self._done)
        from_frames = sum(name.startswith(FRAME_PREFIX) for name, _ in self._done) if self.frames else 0
        self._frames_left = max(self.frames.most - from_frames, 1) if self.frames else 0
        self.total = self.labelled_total + from_frames + self._frames_left
        self.left = self.labelled_total - labelled + self._frames_left

    def note_outcome(self, record: Record, is_finished: bool = False) -> None:
        """Any thread may call it."""
        if self.frames and record["source"].startswith(FRAME_PREFIX):
            self.frames.note_outcome(record, is_finished)
        if self.weather_shares:
            self._outcomes[record["source"], record["variant"]] = record.get("weather"), record["status"] == "kept"

    def kept_weathers(self) -> Counter[str]:
        """Of this run, and of earlier ones into its folder."""
        return Counter(weather for weather, is_kept in self._outcomes.values() if weather and is_kept)

    def is_done(self, source: str, variant: int) -> bool:
        return (source, variant) in self._done

    def check_first_window(self, progress: Progress) -> None:
        """What is wrong with the settings or the class table stops the run. One bad file does not."""
        window = self._window(0, when_slow(progress))
        for one in window:
            if isinstance(one.fault, UnknownLabelError):
                raise one.fault
            self._maker.pipeline.validate(one.class_ids)
        if len(window) >= min(WINDOW, len(self._sources)) > 0 and window[0].fault and all(one.fault for one in window):
            raise window[0].fault

    def batches(self, size: int) -> Iterator[Batch]:
        """Every source gets one variant before any gets two. An empty batch says to ask again after the next result.

        A batch that is partly finished comes whole, since its other rows could change a sample's rounding.
        """
        batches = self._planned_batches(size)
        if self.frames:
            batches = self._with_frames(batches, self._frame_batches(self.frames, size))
        for batch in self._balanced(batches, batches_ahead(size)) if self._is_mix_asked else batches:
            if not (batch and all(self.is_done(slot.source.name, slot.variant) for slot in batch)):
                yield batch

    def _with_frames(self, labelled: Iterator[Batch], frames: Iterator[Batch]) -> Iterator[Batch]:
        """In turns, so that a run that is cut short has the same share of each."""
        ahead = 0  # the frames' samples, in units of 1 / labelled_total
        for batch in labelled:
            yield batch
            ahead -= len(batch) * self._frame_quota
            while ahead < 0 and (from_frames := next(frames, None)) is not None:
                yield from_frames
                ahead += len(from_frames) * self.labelled_total
        yield from frames

    def _frame_batches(self, frames: FrameQueue, size: int) -> Iterator[Batch]:
        shard, shards = self._maker.settings.shard_of
        size_for = self._maker.pipeline.size_for
        batch: Batch = []
        last_size = None
        count = unmade = 0
        for slot in frames.slots():
            if batch and (slot is None or size_for(slot.size) != last_size):
                yield batch
                batch = []
            if slot is None:
                yield []
                continue
            batch.append(Slot(slot.source, slot.variant, self._weather_plan.for_frame(count * shards + shard - 1)))
            last_size = size_for(slot.size)
            count += 1
            unmade += not self.is_done(slot.source.name, slot.variant)
            if len(batch) == size:
                yield batch
                batch = []
        if batch:
            yield batch
        self._settle_frames(count, unmade)

    def _settle_frames(self, count: int, unmade: int) -> None:
        """Now that the number of samples from frames is known."""
        labelled_left = self.left - self._frames_left
        self.total = self.labelled_total + count
        self.left = labelled_left + unmade
        self._frames_left = unmade

    def _planned_batches(self, size: int) -> Iterator[Batch]:
        for variant in range(self._count if self.left else 0):
            start = 0
            while start < len(self._sources):
                if start not in self._windows and self._deadline.left() < SLOWDOWN * self._first_mask_seconds:
                    return
                window = self._window(start)
                start += len(window)
                weathers = [self._weather_plan(one.source.name, variant) for one in window]
                filling: dict[Size, Batch] = {}
                for row in in_turns(weathers) if self._is_mix_asked else range(len(window)):
                    working_size = self._maker.pipeline.size_for(window[row].size)
                    filling.setdefault(working_size, []).append(Slot(window[row].source, variant, weathers[row]))
                    if len(filling[working_size]) == size:
                        yield filling.pop(working_size)
                yield from filling.values()

    def _balanced(self, batches: Iterator[Batch], ahead: int) -> Iterator[Batch]:
        """It looks only at batches that must have ended by now, so timing changes no sample's weather."""
        balance = WeatherBalance(self.weather_shares)
        under_way: deque[Batch] = deque()
        for planned in batches:
            if not planned:
                yield planned
                continue
            for slot in under_way.popleft() if len(under_way) == ahead else ():
                _, is_kept = self._outcomes.get((slot.source.name, slot.variant), (None, True))
                balance.end(str(slot.weather), is_kept)
            batch = []
            for slot in planned:
                recorded, _ = self._outcomes.get((slot.source.name, slot.variant), (None, True))
                batch.append(slot._replace(weather=balance.begin(str(slot.weather), recorded)))
            under_way.append(batch)
            yield batch

    def _window(self, start: int, progress: Progress = silent) -> list[SourceStats]:
        if start not in self._windows:
            sources = self._sources[start : start + WINDOW]
            began = time.monotonic()
            end = began + READING_SHARE * self._deadline.left()
            window: list[SourceStats] = []
            with closing(self._maker.read_stats(sources)) as all_stats:
                for stats in all_stats:
                    progress("Reading masks", len(window), len(sources))
                    if start > 0 and not window:  # the very first mask also waits for the encoding to be decided
                        self._first_mask_seconds = time.monotonic() - began
                    window.append(stats)
                    if time.monotonic() > end:
                        break
            self._require_unchanged([one.source for one in window if not one.fault])
            self._windows[start] = most_useful_first(window, self._maker.recipe.small_width)
        return self._windows[start]

    def _require_unchanged(self, sources: list[Source]) -> None:
        used = [source for source in sources if source.name in self._digests]
        for source, digest in zip(used, in_parallel(Source.digest, used), strict=True):
            if digest != self._digests[source.name]:
                raise WhitecapError(
                    f"{source.name} or its photo has changed since this folder's samples were made "
                    "from it. Restore it, or choose another output folder."
                )
