"""Kills a run at random moments, resumes it each time, and compares it with an unbroken one.

python -m benchmarks.kills
"""

import tempfile
from pathlib import Path

from benchmarks.common import print_table
from support.bundles import bundle
from support.data import DATA
from support.kills import killed_and_resumed
from support.tools import contents

KILLS = 100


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
