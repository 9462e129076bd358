"""`tune`: races the plans against `exact`, then confirms the fastest that passed on fresh seeds."""

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from whitecap.bundle import Bundle
from whitecap.datasets.dataset import Dataset
from whitecap.engines.base import OutOfDeviceMemoryError
from whitecap.errors import WhitecapError
from whitecap.evaluation.plan_trials import FEWEST_SOURCES, Bench, Trials
from whitecap.progress import Progress
from whitecap.runtime.building import build_missing
from whitecap.runtime.check.reference import spread
from whitecap.runtime.method import Pace
from whitecap.runtime.plans import EXACT, Plan
from whitecap.runtime.settings import Settings, seconds_in
from whitecap.runtime.survey import WINDOW, survey
from whitecap.runtime.tuned import PlanResult, Tuning
from whitecap.runtime.workshop import Workshop

RACE, CONFIRMATION = 0.55, 0.95  # shares of the time, by which each stage ends
LOOK_EVERY = 4  # rounds between two looks at the race
CONFIRMING_ROUNDS = 2  # times those that the plan needed to pass; fixed beforehand, so no peeking
BATCH_SIZES = (1, 2, 4)


class Tuner:
    def __init__(self, bundle: Bundle, dataset: Dataset, settings: Settings, progress: Progress) -> None:
        generates = bundle.manifest.recipe.method == "generate"
        self.workshop = Workshop(bundle, dataset, replace(settings, filter=not generates))
        self._bench, self._progress, self._seed = Bench(self.workshop, dataset), progress, settings.seed
        self._began, self._limit = settings.began, seconds_in(settings.budget)
        # Masks alone, so that no pasted pixel takes part in a comparison of generators.
        sources = [replace(one, photo=None) if generates else one for one in spread(dataset.sources, WINDOW)]
        surveys = [one for one in survey(sources, self.workshop.source_classes) if not one.fault]
        if len(surveys) < FEWEST_SOURCES:
            raise WhitecapError(f"`tune` needs at least {FEWEST_SOURCES} readable sources, and found {len(surveys)}.")
        self._surveys = [surveys[index] for index in np.random.default_rng(0).permutation(len(surveys))]
        self._slowest_trial = 0.0

    def tune(self, plans: Sequence[Plan]) -> Tuning:
        plans = [plan for plan in plans if plan != EXACT and self.workshop.can_follow(plan)]
        build_missing(self.workshop.bundle, self.workshop.networks, self.workshop.sizes, 1, self._progress)
        self._bench.start(self._progress)
        self.workshop.start([EXACT, *plans], 1, self._progress)
        self._ready = time.monotonic()

        exact, rivals = Trials(EXACT), [Trials(plan) for plan in plans]
        self._race(exact, rivals)
        results = {trials.plan.name: trials.against(exact) for trials in (exact, *rivals)}
        winner, fresh_exact = EXACT, Trials(EXACT)
        for rival in sorted(rivals, key=lambda rival: rival.seconds_each):
            if results[rival.plan.name].outcome == "passed" and rival.seconds_each < exact.seconds_each:
                results[rival.plan.name] = result = self._confirm(rival, fresh_exact)
                if result.outcome == "confirmed":
                    winner = rival.plan
                    break
        tuning = Tuning(results=list(results.values()), plan=winner, batch_seconds=self._time_batches(winner))
        tuning.store_for(self.workshop)
        return tuning

    def _race(self, exact: Trials, rivals: list[Trials]) -> None:
        """A plan leaves once it has passed or failed, or a faster one has passed."""
        racing = rivals
        for round_number in count(1):
            if not racing or not all(self._trial(trials, self._seed, RACE) for trials in (exact, *racing)):
                return
            if round_number % LOOK_EVERY == 0:
                # By time for each sample made: the share that is kept is still too uncertain to go by.
                outcomes = {rival: rival.against(exact).outcome for rival in rivals}
                best = min((r.seconds / r.rounds for r in rivals if outcomes[r] == "passed"), default=np.inf)
                racing = [r for r in racing if outcomes[r] == "too few samples" and r.seconds / r.rounds < best]

    def _confirm(self, rival: Trials, exact: Trials) -> PlanResult:
        fresh, seed = Trials(rival.plan), self._seed + 1_000_000
        for done in range(CONFIRMING_ROUNDS * rival.rounds):
            if not all(self._trial(trials, seed, CONFIRMATION) for trials in (exact, fresh) if trials.rounds == done):
                break
        result = fresh.against(exact)
        return result.model_copy(update={"outcome": "confirmed" if result.outcome == "passed" else "not confirmed"})

    def _trial(self, trials: Trials, seed: int, share: float) -> bool:
        """The plan's next round, unless that would outlast `share` of the time."""
        start, available = time.monotonic(), self._began + self._limit - self._ready
        if start + self._slowest_trial > self._ready + share * available:
            return False
        self._progress("Tuning, in seconds", start - self._began, self._limit)
        lap, row = divmod(trials.rounds, len(self._surveys))
        self._bench.measure(trials, self._surveys[row], seed + lap)
        self._slowest_trial = max(self._slowest_trial, time.monotonic() - start)
        return True

    def _time_batches(self, plan: Plan) -> dict[int, float]:
        """Of generation alone. Sizes that there is no time or memory for are left out."""
        workshop, seconds = self.workshop, dict[int, float]()
        generates = workshop.recipe.method == "generate"
        for size in BATCH_SIZES[: 1 if workshop.networks.engine.name == "cpu" else None]:  # one call fills a CPU
            orders = [
                workshop.order(self._surveys[0], variant, self._seed) for variant in range(size if generates else 1)
            ]
            try:
                if time.monotonic() + size * self._slowest_trial > self._began + self._limit:
                    break
                if size > 1:
                    workshop.networks.release(*workshop.networks.graphs)  # their profiles are about to widen
                    workshop.start([plan], size, self._progress)
                samples = [workshop.make(orders, plan, size, Pace())[0] for _ in range(2)]  # the first warms up
            except OutOfDeviceMemoryError:
                break
            seconds[size] = samples[-1].seconds * size
        return seconds
