"""Kills a run at random moments."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from support.tools import REPOSITORY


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
