"""`tune`: races the plans against `exact`, then the leader's add-ons, and confirms the fastest on fresh seeds."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations, count

import numpy as np

from whitecap.bundle.engines import build_missing, int8_build_seconds
from whitecap.bundle.manifest import Bundle
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.sources import spread
from whitecap.engines.base import OutOfDeviceMemoryError
from whitecap.errors import WhitecapError
from whitecap.evaluation.plan_measurements import FEWEST_SOURCES, Measurer, PlanMeasurements
from whitecap.progress import Progress
from whitecap.runtime.diffusion.plans import ADD_ONS, EXACT, PLANS, Plan
from whitecap.runtime.job.maker import SampleMaker
from whitecap.runtime.job.settings import Settings, seconds_in
from whitecap.runtime.job.tuning import PlanResult, Tuning
from whitecap.runtime.job.windows import WINDOW
from whitecap.threads import one_blas_thread

RACE, ADD_ON_RACE, CONFIRMATION = 0.4, 0.65, 0.95  # shares of the time, by which each stage ends
MOST_BUILDING = 0.15  # of the time, for INT8 engines
LOOK_EVERY = 4  # rounds; a plan makes them in a row, as the next plan may need other engines loaded
CONFIRMING_ROUNDS = 2  # times those that the plan needed to pass; fixed beforehand, so no peeking
BATCH_SIZES = (1, 2, 4)


class Tuner:
    """`baseline` is the bundle whose `exact` is the standard, if that is another one."""

    def __init__(
        self, bundle: Bundle, baseline: Bundle | None, dataset: Dataset, settings: Settings, progress: Progress
    ) -> None:
        generates = bundle.manifest.recipe.method == "generate"
        settings = replace(settings, filter=not generates)
        self.maker = self._standard = SampleMaker(bundle, dataset, settings)
        if baseline:
            _require_alike(bundle, baseline)
            self._standard = SampleMaker(baseline, dataset, settings)
        self._measurer = Measurer(self.maker, progress)
        self._progress = progress
        self._seed = settings.seed
        self._began = self._ready = settings.began
        self._limit = seconds_in(settings.budget)
        sources = [one.source for one in self.maker.read_stats(spread(dataset.sources, WINDOW)) if not one.fault]
        if len(sources) < FEWEST_SOURCES:
            raise WhitecapError(f"`tune` needs at least {FEWEST_SOURCES} readable sources, and found {len(sources)}.")
        if generates:  # masks alone, so that no pasted pixel takes part in a comparison of generators
            sources = [replace(source, photo=None) for source in sources]
        self._sources = [sources[index] for index in np.random.default_rng(0).permutation(len(sources))]
        self._slowest_trial = 0.0
        self._notices: list[str] = []
        self._exact = PlanMeasurements(EXACT)
        self._candidates: list[PlanMeasurements] = []
        self._outrun: set[PlanMeasurements] = set()

    @one_blas_thread()
    def tune(self, named: Sequence[Plan]) -> Tuning:
        """Tries only the `named` plans, if there are any."""
        for plan in named:
            self.maker.require(plan)
        for int8 in {False, *(plan.int8 for plan in named)}:
            build_missing(self.maker.bundle, self.maker.networks, self.maker.sizes, 1, self._progress, int8)
        self._measurer.start(self._progress)
        self._loaded_for(EXACT)
        self._ready = time.monotonic()

        if named:
            self._race(named, ADD_ON_RACE, to_the_end=True)
        else:
            self._race((plan for plan in PLANS.values() if not self.maker.unsupported_reason(plan)), RACE)
            self._race(self._with_add_ons(), ADD_ON_RACE)
        exact, winner, fresh_exact = self._exact, EXACT, PlanMeasurements(EXACT)
        results = {one: one.against(exact) for one in (exact, *self._candidates)}
        for candidate in self._outrun:
            results[candidate] = results[candidate].model_copy(update={"outcome": "slower", "limiting": None})
        for candidate in sorted(self._passed(), key=lambda candidate: candidate.seconds_each):
            if candidate.seconds_each < exact.seconds_each:
                results[candidate] = self._confirm(candidate, fresh_exact)
                if results[candidate].outcome == "confirmed":
                    winner = candidate.plan
                    break
        seconds = self._time_batches(winner)
        tuning = Tuning(results=list(results.values()), plan=winner, batch_seconds=seconds, notices=self._notices)
        tuning.store_for(self.maker)
        return tuning

    def _passed(self) -> list[PlanMeasurements]:
        """Fastest first, by each sample made: the share that is kept is still too uncertain to go by."""
        passed = [candidate for candidate in self._candidates if candidate.against(self._exact).outcome == "passed"]
        return sorted(passed, key=lambda candidate: candidate.time_against(self._exact))

    def _race(self, plans: Iterable[Plan], share: float, to_the_end: bool = False) -> None:
        """A plan leaves once it has passed or failed or, unless `to_the_end`, a faster one has passed."""
        racing = sorted((PlanMeasurements(plan) for plan in plans if plan != EXACT), key=lambda one: one.plan.int8)
        self._candidates += racing
        for rounds in count(LOOK_EVERY, LOOK_EVERY):
            if not racing or not self._advance([self._exact, *racing], rounds, self._seed, share):
                return
            best = min((candidate.time_against(self._exact) for candidate in self._passed()), default=np.inf)
            unsettled = [
                candidate for candidate in racing if candidate.against(self._exact).outcome == "too few samples"
            ]
            self._outrun |= {
                candidate for candidate in unsettled if not to_the_end and candidate.time_against(self._exact) >= best
            }
            racing = [candidate for candidate in unsettled if candidate not in self._outrun]

    def _with_add_ons(self) -> list[Plan]:
        """The leading plan, with each combination of the add-ons that work here."""
        leader, usable = next((candidate.plan for candidate in self._passed()), EXACT), []
        for name in (name for name in ADD_ONS if leader.plus(name) != leader):
            if reason := self.maker.unsupported_reason(leader.plus(name)) or (
                name == "int8" and self._int8_unsupported_reason()
            ):
                self._notices.append(f"+{name} was not tried: it {reason}")
            else:
                usable.append(name)
        return [leader.plus(*names) for size in range(len(usable), 0, -1) for names in combinations(usable, size)]

    def _int8_unsupported_reason(self) -> str | None:
        maker = self.maker
        building = int8_build_seconds(maker.bundle, maker.networks, maker.sizes)
        if building > MOST_BUILDING * self._limit or not self._in_time(building + self._slowest_trial, ADD_ON_RACE):
            return f"needs more time. Allow more, or first: whitecap build {maker.bundle.folder} --int8"
        try:
            self._loaded_for(EXACT.plus("int8"))
        except WhitecapError as error:
            return f"does not work here. {error}"
        return None

    def _confirm(self, candidate: PlanMeasurements, exact: PlanMeasurements) -> PlanResult:
        fresh = PlanMeasurements(candidate.plan)
        for rounds in range(LOOK_EVERY, CONFIRMING_ROUNDS * candidate.rounds + 1, LOOK_EVERY):
            if not self._advance([exact, fresh], rounds, self._seed + 1_000_000, CONFIRMATION):
                break
        result = fresh.against(exact)
        return result.model_copy(update={"outcome": "confirmed" if result.outcome == "passed" else "not confirmed"})

    def _advance(self, field: Sequence[PlanMeasurements], rounds: int, seed: int, share: float) -> bool:
        """Brings each plan in turn up to `rounds`, unless the time runs out."""
        return all(self._trial(one, seed, share) for one in field for _ in range(one.rounds, rounds))

    def _trial(self, measurements: PlanMeasurements, seed: int, share: float) -> bool:
        """The plan's next round, unless that would outlast `share` of the time."""
        if not self._in_time(self._slowest_trial, share):
            return False
        start, (lap, row) = time.monotonic(), divmod(measurements.rounds, len(self._sources))
        self._progress("Tuning, in seconds", start - self._began, self._limit)
        self._measurer.measure(self._loaded_for(measurements.plan), measurements, self._sources[row], seed + lap)
        self._slowest_trial = max(self._slowest_trial, time.monotonic() - start)
        return True

    def _in_time(self, seconds: float, share: float) -> bool:
        return time.monotonic() + seconds <= self._ready + share * (self._began + self._limit - self._ready)

    def _loaded_for(self, plan: Plan) -> SampleMaker:
        return self._load(self._standard if plan == EXACT else self.maker, plan, 1)

    def _load(self, maker: SampleMaker, plan: Plan, batch_size: int) -> SampleMaker:
        """Only one denoiser is in memory at a time."""
        for other in {self._standard, self.maker} - {maker}:
            other.networks.release(*other.bundle.manifest.denoiser)
        maker.start(plan, batch_size, self._progress)
        return maker

    def _time_batches(self, plan: Plan) -> dict[int, float]:
        """Of generation alone. Sizes that there is no time or memory for are left out."""
        maker, seconds = self.maker, dict[int, float]()
        generates = maker.recipe.method == "generate"
        for size in BATCH_SIZES[: 1 if maker.networks.engine.name == "cpu" else None]:  # one call fills a CPU
            inputs = [maker.read(self._sources[0], variant, self._seed) for variant in range(size if generates else 1)]
            try:
                if time.monotonic() + size * self._slowest_trial > self._began + self._limit:
                    break
                if size > 1:
                    maker.networks.release(*maker.networks.graphs)  # their profiles are about to widen
                self._load(maker, plan, size)
                samples = [maker.make(inputs, plan, size)[0] for _ in range(2)]  # the first warms up
            except OutOfDeviceMemoryError:
                break
            seconds[size] = samples[-1].seconds * size
        return seconds


def _require_alike(bundle: Bundle, baseline: Bundle) -> None:
    own, other = (one.manifest.recipe.model_dump(exclude={"models"}) for one in (bundle, baseline))
    if differing := [key for key in own if own[key] != other.get(key)]:
        raise WhitecapError(
            f"The baseline {baseline.folder} differs from {bundle.folder} in its recipe's {differing[0]}. "
            "Export both from one recipe, at the same sizes."
        )
