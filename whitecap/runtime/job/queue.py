"""The samples that a run still has to make, in order."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from whitecap.arrays import Size
from whitecap.datasets.frames import FRAME_PREFIX
from whitecap.datasets.records import Record
from whitecap.datasets.sources import Source
from whitecap.datasets.stats import SourceStats
from whitecap.runtime.job.deadline import Deadline
from whitecap.runtime.job.frame_queue import FrameQueue
from whitecap.runtime.job.history import Batch, History, Slot
from whitecap.runtime.job.maker import SampleMaker
from whitecap.runtime.job.total import Rounds, until_kept
from whitecap.runtime.job.weather_mix import WeatherBalance, WeatherPlan, in_turns, shares_among
from whitecap.runtime.job.windows import Windows

AHEAD = 8  # samples
FEWEST_AHEAD = 4  # batches


def batches_ahead(batch_size: int) -> int:
    """How many may be begun before the oldest has ended. More keep the threads busy, and fewer hold the weather mix."""
    return max(AHEAD // batch_size, FEWEST_AHEAD)


class WorkQueue:
    """`total` and `left` count samples, or with `--total` kept samples."""

    def __init__(
        self, sources: Sequence[Source], maker: SampleMaker, history: History, deadline: Deadline, out: Path | None
    ) -> None:
        settings = maker.settings
        self.history = history
        self.windows = Windows(sources, maker, deadline)
        self._sources = sources
        self._maker = maker
        self._count = settings.count or 1
        self.rounds = Rounds(sources, self.windows, history) if settings.total else None
        if self.rounds:
            self._frame_quota = round(settings.own_total * maker.frame_share)
            self.labelled_total = settings.own_total - self._frame_quota
        else:
            self.labelled_total = len(sources) * self._count
            self._frame_quota = round(self.labelled_total * maker.frame_share / (1 - maker.frame_share))
        self.frames = FrameQueue(settings.frames, out, self._frame_quota, maker, deadline) if settings.frames else None
        self.total = self.left = self._frames_left = 0

        self._is_mix_asked = bool(settings.asked_weathers)
        self.weather_shares = shares_among(maker.pipeline.weathers, settings.asked_weathers)
        planned = maker.dataset.sources[: settings.limit if self._is_mix_asked else None]
        self._weather_plan = WeatherPlan(self.weather_shares, planned, settings.seed)

    def take_over(self, finished: Iterable[Record]) -> None:
        """The output folder's samples."""
        history = self.history
        for record in finished:
            history.take_over(record)
            if self.frames and "frame" in record:
                self.frames.note_outcome(record, is_finished=True)
        if self.rounds:
            self.total = self._maker.settings.own_total
            self.left = max(self.total - len(history.kept_before()), 0)
            return
        used = [source.name for source in self._sources if source.name in history.outcomes]
        labelled = sum(history.done_among(name, self._count) for name in used)
        from_frames = 0
        if self.frames:  # near-duplicates and unreadable frames are found on the way, so at first this is an estimate
            names = [name for name in history.outcomes if name.startswith(FRAME_PREFIX)]
            from_frames = sum(history.done_among(name, len(history.outcomes[name])) for name in names)
            self._frames_left = max(self.frames.most - from_frames, 1)
        self.total = self.labelled_total + from_frames + self._frames_left
        self.left = self.labelled_total - labelled + self._frames_left

    def note_outcome(self, record: Record) -> None:
        """Any thread may call it."""
        self.history.note(record)
        if self.frames and "frame" in record:
            self.frames.note_outcome(record)

    def done_of_left(self, statuses: Counter[str]) -> int:
        return statuses["kept"] if self.rounds else statuses.total()

    def batches(self, size: int) -> Iterator[Batch]:
        """Every source gets one variant before any gets two."""
        batches = self.rounds.batches(partial(self._batched, size=size)) if self.rounds else self._counted_batches(size)
        if self.frames:
            batches = self._with_frames(batches, self._frame_batches(self.frames, size))
        if self.rounds:
            batches = until_kept(self.left, batches, self.history)
        for batch in self._balanced(batches, batches_ahead(size)) if self._is_mix_asked else batches:
            if not (batch and all(self.history.is_done(slot.source.name, slot.variant) for slot in batch)):
                yield batch

    @property
    def _replays(self) -> bool:
        """A run that was only stopped goes through its finished samples again, to end as an unbroken one would.

        A batch that is partly finished then comes whole, since its other rows could change a sample's rounding.
        """
        return self.history.is_unbroken and not self.rounds

    def _is_due(self, source: Source, variant: int) -> bool:
        return self._replays or not self.history.is_done(source.name, variant)

    def _counted_batches(self, size: int) -> Iterator[Batch]:
        for turn in range(self._count if self.left else 0):
            for window in self.windows:
                wanted = [(one, self.history.variant_for(one.source.name, turn)) for one in window]
                due = [(one, variant) for one, variant in wanted if self._is_due(one.source, variant)]
                yield from self._batched(due, size)
            if self.windows.is_out_of_time:
                return

    def _batched(self, wanted: list[tuple[SourceStats, int]], size: int) -> Iterator[Batch]:
        """By the size that the networks work at."""
        slots = [Slot(one.source, variant, self._weather_plan(one.source.name, variant)) for one, variant in wanted]
        takes_turns = self._is_mix_asked and self._replays
        filling: dict[Size, Batch] = {}
        for row in in_turns([slot.weather for slot in slots]) if takes_turns else range(len(slots)):
            working_size = self._maker.pipeline.size_for(wanted[row][0].size)
            filling.setdefault(working_size, []).append(slots[row])
            if len(filling[working_size]) == size:
                yield filling.pop(working_size)
        yield from filling.values()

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
            variant = self.history.variant_for(slot.source.name, slot.turn)
            is_done = self.history.is_done(slot.source.name, variant)
            if not (is_done or frames.index.is_present(slot.source.name)):  # its sample was vetoed, and it has gone
                continue
            if self._is_due(slot.source, variant):
                batch.append(Slot(slot.source, variant, self._weather_plan.for_frame(count * shards + shard - 1)))
            last_size = size_for(slot.size)
            count += 1
            unmade += not is_done
            if len(batch) == size:
                yield batch
                batch = []
        if batch:
            yield batch
        if not self.rounds:
            self._settle_frames(count, unmade)

    def _settle_frames(self, count: int, unmade: int) -> None:
        """Now that the number of samples from frames is known."""
        labelled_left = self.left - self._frames_left
        self.total = self.labelled_total + count
        self.left = labelled_left + unmade
        self._frames_left = unmade

    def _balanced(self, batches: Iterator[Batch], ahead: int) -> Iterator[Batch]:
        """It looks only at batches that must have ended by now, so timing changes no sample's weather."""
        earlier = None if self._replays else Counter(one.weather for one in self.history.kept_before() if one.weather)
        balance = WeatherBalance(self.weather_shares, earlier)
        under_way: deque[Batch] = deque()
        for planned in batches:
            if not planned:
                yield planned
                continue
            for slot in under_way.popleft() if len(under_way) == ahead else ():
                outcome = self.history.of(slot)
                balance.end(str(slot.weather), outcome is None or outcome.status == "kept")
            batch = []
            for slot in planned:
                outcome = self.history.of(slot)
                weather = balance.begin(str(slot.weather), outcome.weather if outcome else None)
                batch.append(slot._replace(weather=weather))
            under_way.append(batch)
            yield batch
