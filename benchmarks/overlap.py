"""How busy the real command keeps a simulated device that only waits. Samples are checked and written to disk.

python -m benchmarks.overlap [marine|snow]...
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from click.testing import CliRunner
from PIL import Image

import whitecap
from benchmarks.common import print_table
from benchmarks.waiting_device import WaitingDevice
from support import checkpoints
from support.bundles import WORK, bundle
from support.data import DATA, lars
from support.tools import records
from whitecap.bundle import engines
from whitecap.bundle.manifest import Bundle
from whitecap.cli import main as command
from whitecap.runtime.job.maker import SampleMaker

MEASURED = 12  # seconds of device time, or more
FULL_HD = WORK / "lars-1080p"
MARINE = ["--plan", "small-10+pooled"]
SNOW = ["--plan", "steps-14", "--batch-size", 4]
# The method, the dataset in words, its options, its sources, and the device's seconds for one attempt at a sample.
CASES = [
    ("marine", "MaSTr1325, 512x384", [DATA / "mastr1325-layout", *MARINE], 12, (0.2, 0.06)),
    ("marine", "LaRS, 1920x1080", [FULL_HD, "--reference", DATA / "mastr1325-layout", *MARINE], 12, (0.2, 0.5)),
    ("snow", "RUGD, 688x550", [DATA / "rugd", *SNOW], 13, (0.5, 0.06)),
    ("snow", "RELLIS-3D, 1920x1200", [DATA / "rellis3d", *SNOW], 1, (0.5,)),
]


def bundle_for(method: str) -> Path:
    """Only its shapes matter."""
    if method == "marine":
        return bundle("overlap-marine", "marine", starter=True, sizes=["512x384", "768x448"])
    clipseg = checkpoints.full_clipseg(WORK / "full/snow") / "filter"
    return bundle("overlap-snow", "snow", starter=True, sizes=["512x512"], filter=clipseg, checker=False)


def link_full_hd_pairs() -> None:
    for source in lars().sources:
        with Image.open(source.photo) as photo:
            is_full_hd = photo.size == (1920, 1080)
        for path in (source.photo, source.mask) if is_full_hd else ():
            link = FULL_HD / path.parent.name / path.name
            link.parent.mkdir(parents=True, exist_ok=True)
            if not link.exists():
                link.symlink_to(path.resolve())


def run_on(device: WaitingDevice, words: list[object]) -> tuple[list[dict], float]:
    """The records, and the process's CPU seconds from the end of start-up."""
    read, start, cpu_times = SampleMaker.read, SampleMaker.start, []

    def reading(self: SampleMaker, *given: object) -> object:
        found = read(self, *given)
        device.thread.name, device.thread.pixels = found.source.name, found.photo
        return found

    def starting(self: SampleMaker, *given: object) -> None:
        start(self, *given)
        device.busy.clear()
        device.gflop = 0
        cpu_times.append(time.process_time())

    with (
        tempfile.TemporaryDirectory(dir=WORK) as out,
        mock.patch.object(engines, "open_engine", return_value=device),
        mock.patch.multiple(SampleMaker, read=reading, start=starting),
    ):
        result = CliRunner().invoke(command, [*map(str, words), "-o", out], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        assert json.loads(Path(out, "run.json").read_text())["checked"]
        return records(Path(out)), time.process_time() - cpu_times[0]


def attempts_in(made: list[dict]) -> int:
    return sum(1 + len(record.get("earlier", [])) for record in made if not record.get("skipped"))


def main(methods: list[str]) -> None:
    link_full_hd_pairs()
    rows = []
    for method, name, options, sources, speeds in (case for case in CASES if case[0] in methods):
        folder = bundle_for(method)
        if method == "marine":
            whitecap.check(folder, DATA / "mastr1325-layout", DATA / "mastr1325-layout")  # fits the head
        device, words = WaitingDevice(Bundle.open(folder)), ["run", folder, *options, "--limit", sources]
        made, _ = run_on(device, [*words, "--count", 2 if method == "marine" else 1])
        gflop_each = device.gflop / attempts_in(made)
        for seconds in speeds:
            device.seconds_per_gflop = seconds / gflop_each
            made, cpu_seconds = run_on(device, [*words, "--count", -(-round(MEASURED / max(seconds, 0.15)) // sources)])
            attempts, wall = attempts_in(made), device.busy[-1][1] - device.busy[0][0]
            busy = sum(end - start for start, end in device.busy)
            kept = sum(record["status"] == "kept" for record in made)
            figures = (
                f"{busy / attempts:.2f}",
                f"{busy / wall:.0%}",
                f"{cpu_seconds / attempts:.3f}",
                f"{cpu_seconds / kept:.3f}",
            )
            rows.append([f"{method}, {name}", *figures, f"{kept} of {attempts}"])
            print(rows[-1], flush=True)
    print_table(["simulated", "device, s", "busy", "host CPU, s", "for each kept", "attempts kept"], rows)


if __name__ == "__main__":
    main(sys.argv[1:] or ["marine", "snow"])
