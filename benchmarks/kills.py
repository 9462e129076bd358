"""Kills a run at random moments, resumes it each time, and compares it with an unbroken one.

python -m benchmarks.kills
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import DATA, bundle, print_table
from support.tools import REPOSITORY, contents

KILLS = 100


def killed_and_resumed(words: list[object], out: Path, kills: int) -> int:
    """Returns how many kills met a running process. Nine in ten come while it makes samples."""
    command, rng, landed = (
        [sys.executable, REPOSITORY / "cli.py", *map(str, words), "-o", out],
        np.random.default_rng(0),
        0,
    )
    for _ in range(kills):
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as child:
            if in_start_up := rng.random() < 0.1:
                time.sleep(rng.uniform(0, 1))
            while not in_start_up and not (child.stderr.readline() or "Making").startswith("Making"):
                pass
            time.sleep(rng.uniform(0, 0.08))
            landed += child.poll() is None
            child.kill()
    subprocess.run(command, capture_output=True, check=True)
    return landed


def main() -> None:
    words = ["run", bundle("starter-marine", "marine", starter=True), DATA / "mastr1325-layout", "--no-filter"]
    words += ["--plan", "small-4", "--steps", 1, "--count", 30, "--batch-size", 2]
    with tempfile.TemporaryDirectory() as folder:
        killed_and_resumed(words, unbroken := Path(folder, "unbroken"), 0)
        landed = killed_and_resumed(words, broken := Path(folder, "broken"), KILLS)
        rows = [[landed, len(contents(broken)[1]), contents(broken) == contents(unbroken)]]
    print_table(["kills", "samples", "identical to the unbroken run"], rows)


if __name__ == "__main__":
    main()
