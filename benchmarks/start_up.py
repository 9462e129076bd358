"""The wait for the first checked sample when the check must first be fitted, on 40 HD pairs and the starter.

python -m benchmarks.start_up
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import command_seconds, print_table
from support.bundles import bundle
from support.data import DATA

BUSY_PROCESSES = 4


def first_sample_seconds(starter: Path) -> float:
    shutil.rmtree(starter / "heads", ignore_errors=True)
    with tempfile.TemporaryDirectory() as out:
        return command_seconds(["run", starter, DATA / "lars/val", "-o", out, "--limit", 1, "--plan", "small-10"])[0]


def main() -> None:
    starter = bundle("starter-paper", "marine-paper", starter=True)
    idle = first_sample_seconds(starter)
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(BUSY_PROCESSES)]
    try:
        busy = first_sample_seconds(starter)
    finally:
        for process in others:
            process.kill()
    rows = [["idle", f"{idle:.1f}", "1x"], [f"{BUSY_PROCESSES} busy processes", f"{busy:.1f}", f"{busy / idle:.1f}x"]]
    print_table(["machine", "seconds", "against idle"], rows)


if __name__ == "__main__":
    main()
