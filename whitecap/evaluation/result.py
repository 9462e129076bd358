"""What an evaluation found, and what follows from it in plain words."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from whitecap.evaluation.scoring import EQUAL_ALARMS, Table
from whitecap.evaluation.statistics import Estimate

RECALL, FALSE_ALARMS = "obstacle recall", "false alarms in a frame"
TOLERATED = 5  # points of recall that the interval may leave in doubt, for data to be said to help
WEAKEST = 2  # weathers that are named


@dataclass(frozen=True)
class Evaluation:
    results: Table  # by training set, then by measure; shares are in percent
    changes: Table  # against classical augmentation alone
    by_weather: Table  # of one model on generated samples, by weather and then by measure
    verdict: list[str]  # sentences
    method: list[str]  # likewise
    warnings: list[str]
    real_pairs: int = 0
    test_pairs: int = 0
    seeds: int = 0
    models: dict[str, Path] = field(default_factory=dict)  # each training set's, of the first seed
    page: Path | None = None

    def tables(self) -> list[list[list[str]]]:
        """As text. The first row of each has the headings."""
        columns = []
        for arm, measures in self.results.items():
            columns.append([arm, *(f"{one:.1f}" for one in measures.values())])
            if arm in self.changes:
                columns.append(["change", *(f"{one:+.1f}" for one in self.changes[arm].values())])
        names = list(next(iter(self.results.values())))
        tables = [[list(row) for row in zip(["", *names], *columns, strict=True)]]
        if self.by_weather:
            shown = [name for name in names if name in ("mIoU", RECALL, FALSE_ALARMS) or name.startswith("recall,")]
            rows = [[weather, *(f"{one[name]:.1f}" for name in shown)] for weather, one in self.by_weather.items()]
            tables.append([["weather", *shown], *rows])
        return tables

    def weakest_weathers(self) -> list[str]:
        return _weakest(self.by_weather)

    def as_json(self) -> str:
        return json.dumps(_plain(asdict(self)), indent=1)


def verdict_on(arm: str, changes: dict[str, Estimate]) -> str:
    """A change counts only where its whole interval lies on one side of zero."""
    signs = {name: _sign(change) for name, change in changes.items()}
    loses_obstacles = min(signs.get(RECALL, 0), signs.get(EQUAL_ALARMS, 0)) < 0
    if signs["mIoU"] < 0:
        finding = "does harm"
    elif loses_obstacles:
        finding = "raises mIoU, but more obstacles are missed" if signs["mIoU"] else "does harm: obstacles are missed"
    elif signs["mIoU"] > 0 and RECALL in changes and not changes[RECALL].mean - changes[RECALL].margin > -TOLERATED:
        finding = "raises mIoU, but this test cannot tell whether more obstacles are missed"
    elif signs["mIoU"] > 0:
        finding = "helps, but with more false alarms" if signs.get(FALSE_ALARMS, 0) > 0 else "helps"
    elif signs.get(EQUAL_ALARMS, 0) > 0:
        finding = "helps to find obstacles"
    else:
        finding = "makes no clear difference"
    figures = [f"{name} {changes[name]:+.1f}" for name in ("mIoU", RECALL, FALSE_ALARMS) if name in changes]
    return f"Against classical augmentation alone, {arm.removeprefix('+ ')} {finding} ({', '.join(figures)})."


def verdict_on_model(results: dict[str, Estimate], by_weather: Table) -> list[str]:
    verdict = [f"The model's mIoU is {results['mIoU'].mean:.1f}."]
    if RECALL in results and not math.isnan(results[RECALL].mean):
        recall, false_alarms = results[RECALL].mean, results[FALSE_ALARMS].mean
        verdict.append(f"It finds {recall:.0f}% of the obstacles, with {false_alarms:.1f} false alarms in a frame.")
    if weakest := _weakest(by_weather):
        figures = [f"{name} (mIoU {by_weather[name]['mIoU'].mean:.1f})" for name in weakest]
        verdict.append(f"It does worst in {' and '.join(figures)}.")
    return verdict


def _weakest(by_weather: Table) -> list[str]:
    return sorted(by_weather, key=lambda name: by_weather[name]["mIoU"].mean)[:-1][:WEAKEST]


def _sign(change: Estimate) -> int:
    return int(change.mean - change.margin > 0) - int(change.mean + change.margin < 0)


def _plain(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, Estimate):
        return {name: round(one, 3) if math.isfinite(one) else None for name, one in value._asdict().items()}
    if isinstance(value, dict):
        return {key: _plain(one) for key, one in value.items()}
    return str(value) if isinstance(value, Path) else value
