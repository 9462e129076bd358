"""Time and memory for one marine sample, from 2 megapixels to the limit of 50, through the command line.

python -m benchmarks.pixels
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.common import print_table
from support.bundles import bundle
from support.data import DATA, lars
from support.tools import records

WIDTHS = 1920, 3840, 6528, 9408
SOURCE = "yt025_04_00139"  # a harbour with 33 obstacles
# A child's peak memory is at least its parent's, so a small process stands in between.
MEASURING = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], capture_output=True, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


def main() -> None:
    source = next(source for source in lars().sources if SOURCE in source.name)
    starter, reference = bundle("starter-marine", "marine", starter=True), DATA / "mastr1325-layout"
    rows = []
    for width in (WIDTHS[0], *WIDTHS):  # the first run fits the check
        size = width, width * 9 // 16
        with tempfile.TemporaryDirectory() as name:
            data, out = Path(name, "data"), Path(name, "out")
            for path, resample in ((source.photo, Image.Resampling.BICUBIC), (source.mask, Image.Resampling.NEAREST)):
                (data / path.parent.name).mkdir(parents=True)
                Image.open(path).resize(size, resample).save(data / path.parent.name / path.name)
            words = ["run", starter, data, "-o", out, "--reference", reference, "--plan", "small-10"]
            command = [sys.executable, "-c", MEASURING, sys.executable, "cli.py", *map(str, words)]
            seconds, kilobytes = map(float, subprocess.check_output(command).split())
            (record,) = records(out)
        assert record["size"] == "{}x{}".format(*size)
        rows.append([record["size"], f"{size[0] * size[1] / 1e6:.0f}", f"{seconds:.1f}", f"{kilobytes / 1e6:.2f}"])
    print_table(["size", "megapixels", "CPU seconds", "peak memory, GB"], rows[1:])


if __name__ == "__main__":
    main()
