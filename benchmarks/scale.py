"""Every command and its Python call on small and large input, on the starter, and a long run's memory.

python -m benchmarks.scale
"""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import psutil

import whitecap
from benchmarks.common import command_seconds, print_table, timed
from support.bundles import bundle, full_size
from support.data import DATA
from whitecap.datasets.class_files import BUILT_IN
from whitecap.report.page import write_report

SOURCES, SAMPLES = 100_000, 5000
NEW = object()  # stands for an empty folder


def large_dataset(folder: Path) -> Path:
    """Hard links to MaSTr1325's pairs at 512x384, in 100 folders."""
    pairs = whitecap.Dataset.open(shutil.copytree(DATA / "mastr1325-layout", folder.with_name("pairs"))).sources
    for index in range(SOURCES):
        source = pairs[index % len(pairs)]
        for path, target in (
            (source.mask, f"masks/{index // 1000}/{index}.png"),
            (source.photo, f"images/{index // 1000}/{index}.jpg"),
        ):
            (folder / target).parent.mkdir(parents=True, exist_ok=True)
            os.link(path, folder / target)
    shutil.copyfile(BUILT_IN["mastr1325"], folder / "classes.csv")
    return folder


def drained(call: Callable[..., Iterable[object]]) -> Callable[..., object]:
    return lambda *arguments, **options: list(call(*arguments, **options))


def cases(starter: Path, made: Path) -> list[tuple[str, str, list[object], dict[str, object]]]:
    """Each command, its input in words, its arguments and its options. `made` gets the runs that others read."""
    small, hd, many = DATA / "mastr1325-layout", DATA / "lars/val", DATA / "mastr1325-256"
    quick = {"filter": False, "plan": "small-4"}
    real = {"train": small, "generated": [made / "few"], "test": hd, "out": NEW}
    for name, dataset, count in (("few", small, 1), ("many", small, 80)):
        list(whitecap.run(starter, dataset, made / name, count=count, steps=1, **quick))
    return [
        ("doctor", "no bundle", [], {}),
        ("doctor", "a full-size bundle", [full_size("marine")[1]], {}),
        ("inspect", "12 pairs", [small], {}),
        ("inspect", "1,192 colour masks", [many], {}),
        ("export", "the starter", ["marine"], {"out": NEW, "starter": True}),
        ("build", "the starter", [starter], {}),
        ("build", "a full-size bundle", [full_size("marine")[1]], {}),
        ("run", "12 pairs, unchecked on small-4", [starter, small], {"out": NEW, **quick}),
        ("run", "50 HD pairs, likewise", [starter, hd], {"out": NEW, **quick}),
        ("merge", "12 samples", [[made / "few"]], {"out": NEW}),
        ("merge", "960 samples", [[made / "many"]], {"out": NEW}),
        ("check", "12 pairs", [starter, small], {"reference": small}),
        ("check", "50 HD pairs", [starter, hd], {"reference": small}),
        ("tune", "12 pairs, limit 15 s", [starter, small], {"time_limit": "15s", "steps": 19}),
        ("evaluate", "12 pairs, 2 seeds, 50 HD tests", [starter], {**real, "seeds": 2}),
        ("evaluate", "the same, 20 steps", [], {**real, "seeds": 2, "segmenter": "deeplabv3plus", "steps": 20}),
        ("finetune", "12 pairs, 10 steps", ["marine", small], {"out": NEW, "starter": True, "steps": 10}),
        ("finetune", "1,192 pairs, 10 steps", ["marine", many], {"out": NEW, "starter": True, "steps": 10}),
    ]


def words_for(arguments: list[object], options: dict[str, object]) -> list[object]:
    words = [one[0] if isinstance(one, list) else one for one in arguments]
    for key, value in options.items():
        flag = f"--{'no-' * (value is False)}{key.replace('_', '-')}"
        words += [flag] if isinstance(value, bool) else [flag, *words_for([value], {})]
    return words


def main() -> None:
    starter, small = bundle("starter-paper", "marine-paper", starter=True), DATA / "mastr1325-layout"
    with tempfile.TemporaryDirectory() as name:
        out = Path(name)
        shutil.rmtree(starter / "heads", ignore_errors=True)
        rows = [["--help", f"{command_seconds(['--help'])[0]:.2f} s"]]
        rows.append(
            ["fitting the check on 12 pairs", f"{timed(lambda: whitecap.check(starter, small, small))[0]:.1f} s"]
        )
        for command, given, arguments, options in cases(starter, out):
            fresh = [options | {key: tempfile.mkdtemp(dir=out) for key in options if options[key] is NEW} for _ in "ab"]
            call = getattr(whitecap, command)
            call = drained(call) if command in ("run", "check") else call
            in_shell = command_seconds([command, *words_for(arguments, fresh[0])])[0]
            in_python = timed(partial(call, *arguments, **fresh[1]))[0]
            rows.append([f"{command}, {given}", f"{in_shell:.1f} s, and {in_python:.1f} s in Python"])
            print(rows[-1], flush=True)

        large = large_dataset(out / "large")
        whitecap.build(starter, sizes=["64x64"])
        start, memory = time.perf_counter(), []
        samples = whitecap.run(starter, large, out / "long", filter=False, plan="small-4", steps=1, size="64x64")
        for done, _ in zip(range(1, SAMPLES + 1), samples, strict=False):
            if done == 1:
                rows.append(
                    [f"run(), {SOURCES:,} sources, to the first sample", f"{time.perf_counter() - start:.1f} s"]
                )
            if done % 1000 == 0:
                memory.append(f"{psutil.Process().memory_info().rss / 1e6:.0f}")
        samples.close()
        rows.append(["resident memory after each 1,000 samples", f"{', '.join(memory)} MB"])
        rows.append([f"report of {SAMPLES:,} samples", f"{timed(lambda: write_report(out / 'long'))[0]:.2f} s"])
    print_table(["", "measured"], rows)


if __name__ == "__main__":
    main()
