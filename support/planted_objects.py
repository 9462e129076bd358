"""How often the snow starter's filter catches objects that are planted in the starter's own snow."""

from pathlib import Path
from unittest import mock

import numpy as np

import whitecap
from support import landscapes
from whitecap.arrays import Photo
from whitecap.imaging.blending import BlendMask
from whitecap.recipes import STARTERS


def rates(folder: Path, scenes: int) -> dict[str, list[bool]]:
    """One candidate for each scene, with and without a figure or a rock planted in the starter's own snow."""
    (recipe := folder.with_name("one-candidate.toml")).write_text(
        "surface = {candidates = 1, max_candidates = 1, rough_edge = 0}"
    )
    drawn = {str(index): landscapes.draw(np.random.default_rng([5, index])) for index in range(scenes)}
    sources = [whitecap.Source(name, scene.mask, scene.photo) for name, scene in drawn.items()]
    dataset = whitecap.Dataset(sources, whitecap.read_classes(STARTERS / "scenes/snow/classes.csv"))
    paste, rng, painted = BlendMask.paste, np.random.default_rng(0), {}

    def run(change: object) -> list[whitecap.Sample]:
        with mock.patch.object(BlendMask, "paste", lambda *args: change(args[0], paste(*args))):
            samples = whitecap.run(folder, dataset, recipe=recipe, latency="1h")  # one at a time, in order
            return [sample for sample in samples if "candidates" in sample.details]

    def note(blend_mask: BlendMask, image: Photo) -> Photo:
        painted[len(painted)] = image[blend_mask.core]
        return image

    def plant(blend_mask: BlendMask, image: Photo) -> Photo:
        inside = BlendMask(blend_mask.region, 6).core
        scene = landscapes.Landscape(image, np.zeros(image.shape[:2], np.uint8))
        return scene.with_object(inside if inside.any() else blend_mask.region, rng).photo

    samples = run(note)
    # The truth does not come from the filter: rendered snow is bright in every channel, and nothing else is.
    dark = [int((pixels.min(1) < 150).sum()) for pixels in painted.values()]
    planted = run(plant)
    clean = [count < 16 for count in dark]
    outcomes = [
        (s.status == "rejected", "new obstacle" in (p.reason or ""), ok)
        for s, p, ok in zip(samples, planted, clean, strict=True)
    ]
    return {
        "regions that are at least 90% bright": [n < 0.1 * len(p) for n, p in zip(dark, painted.values(), strict=True)],
        "candidates with something dark in the snow, unasked": [not one for one in clean],
        "of those, discarded": [discarded for discarded, _, ok in outcomes if not ok],
        "clean candidates wrongly discarded": [discarded for discarded, _, ok in outcomes if ok],
        "planted objects caught": [caught for _, caught, ok in outcomes if ok],
    }
