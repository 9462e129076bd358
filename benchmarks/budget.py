"""`--budget`, `--latency` and `--dry-run` through the command line, on the starter and a real clock.

python -m benchmarks.budget
"""

import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import print_table
from support.bundles import bundle
from support.data import DATA
from support.tools import records

BUDGETS = np.linspace(12, 21.5, 20)  # seconds
SLICE = 0.01  # seconds


def command_seconds(words: list[object], slow_from: float = np.inf) -> tuple[float, str]:
    """From `slow_from` on, the process is stopped for half of the time."""
    start = time.monotonic()
    command = [sys.executable, "cli.py", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as child:
        while child.poll() is None:
            for action in (signal.SIGSTOP, signal.SIGCONT):
                if time.monotonic() - start > slow_from or action == signal.SIGCONT:
                    child.send_signal(action)
                time.sleep(SLICE)
        if child.returncode:
            raise SystemExit(f"{command} failed")
        return time.monotonic() - start, child.stdout.read()


def main() -> None:
    run = ["run", bundle("starter-marine", "marine", starter=True), DATA / "mastr1325-layout", "--plan", "steps-10"]
    rows = []
    with tempfile.TemporaryDirectory() as name:
        out = Path(name)
        command_seconds([*run, "-o", out / "none", "--dry-run"])  # fits the head
        for count in (2, 5):
            printed = command_seconds([*run, "-o", out / "none", "--count", count, "--dry-run"])[1]
            forecast = float(re.search(r"samples in ([\d.]+) s", printed)[1])
            real = command_seconds([*run, "-o", out / f"forecast-{count}", "--count", count])[0]
            rows.append([f"forecast of {12 * count} samples", f"{forecast:.1f} s, against {real:.1f} s"])
        latency = round(
            1.5 * float(np.median([one["seconds"] for one in records(out / "forecast-5") if "earlier" not in one])), 2
        )
        command_seconds([*run, "-o", out / "latency", "--count", 5, "--latency", f"{latency}s"])
        in_time = [record["seconds"] <= latency for record in records(out / "latency")]
        rows.append([f"--latency {latency}s", f"{sum(in_time)} of {len(in_time)} samples in time"])
        used = [
            command_seconds([*run, "-o", out / str(i), "--count", 99, "--budget", f"{s}s"], s / 2 if i % 2 else np.inf)[
                0
            ]
            / s
            for i, s in enumerate(BUDGETS)
        ]
    for name, shares in (("steady", used[::2]), ("half speed from midway", used[1::2])):
        ended = f"{sum(share <= 1 for share in shares)} of {len(shares)} in time"
        rows.append([f"--budget, {name}", f"{ended}, using {min(shares):.0%} to {max(shares):.0%}"])
    print_table(["", "measured"], rows)


if __name__ == "__main__":
    main()
