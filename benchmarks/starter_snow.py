"""The snow starter: does it paint snow, and does its filter catch objects that are planted in that snow?

python -m benchmarks.starter_snow
"""

from benchmarks.common import print_table
from support.bundles import bundle
from support.planted_objects import rates

SCENES = 100


def main() -> None:
    outcomes = rates(bundle("starter-snow", "snow", starter=True), SCENES)
    print_table(["", "count"], [(name, f"{sum(values)} of {len(values)}") for name, values in outcomes.items()])


if __name__ == "__main__":
    main()
