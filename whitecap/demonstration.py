"""`demo`: both methods on the starter models and a few drawn scenes, with no download."""

from pathlib import Path

from whitecap import api
from whitecap.bundle.manifest import MANIFEST
from whitecap.progress import Progress, silent
from whitecap.recipes import STARTERS

VARIANTS = {"marine": 4, "snow": 2}
WEATHER = "fog,sunset,night,clear"


def demo(out: str | Path = "whitecap-demo", *, progress: Progress = silent) -> dict[str, Path]:
    """Returns each recipe's output folder."""
    folders = {}
    for recipe, count in VARIANTS.items():

        def show(stage: str, done: float, total: float, recipe: str = recipe) -> None:
            progress(f"{recipe}: {stage}", done, total)

        bundle, folders[recipe] = Path(out, f"{recipe}-bundle"), Path(out, recipe)
        if not (bundle / MANIFEST).exists():
            api.export(recipe, bundle, starter=True, checker=False, decoder=False, progress=show)
        # The marine check would need a download.
        scenes, is_checked = STARTERS / "scenes" / recipe, recipe == "snow"
        weather = WEATHER if recipe == "marine" else None
        for _ in api.run(
            bundle,
            scenes,
            folders[recipe],
            count=count,
            weather=weather,
            filter=is_checked,
            engine="cpu",
            progress=show,
        ):
            pass
    return folders
