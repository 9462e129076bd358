"""`evaluate` on the starter's samples: trained on MaSTr1325, tested on LaRS.

python -m benchmarks.usefulness
"""

import whitecap
from support.bundles import WORK, bundle
from support.data import held_out_mastr, lars
from whitecap.cli.results import show_evaluation
from whitecap.datasets.sources import spread

if __name__ == "__main__":
    folder, (real, _) = bundle("starter-marine", "marine", starter=True), held_out_mastr()
    train = whitecap.Dataset(spread(real.sources, 56), real.classes)
    outs = {True: WORK / "checked", False: WORK / "unchecked"}
    for checked, out in outs.items():
        samples = whitecap.run(folder, train, out, plan="steps-10", recipe="marine-paper", filter=checked)
        print(out, sum(len(sample.rejected) for sample in samples), "pictures turned down;", samples.summary.statuses)
    show_evaluation(whitecap.evaluate(folder, train, list(outs.values()), lars()))
