"""Captions in the style bank's words, from what can be measured in a picture and its weather."""

from collections.abc import Sequence

import numpy as np

from starter_training.seascapes import OBSTACLE, SKY, WATER, Seascape
from whitecap.recipes import load_recipe
from whitecap.runtime.generate.prompts import plain_prompt, styled_prompt

BANK = load_recipe("marine").prompt
OBSTACLE_NOUNS = [noun for noun in BANK.styles if noun not in ("sky", "water", "other")]

# Words that a descriptor must hold to be true of a weather, a water colour or a measured trait.
WEATHER_WORDS = {
    "as recorded": "",
    "clear": "clear blue cloudless summer crisp",
    "fog": "fog foggy mist misty haze hazy milky snow",
    "storm": "storm stormy rain rainy drizzle thundery leaden gale",
    "sunset": "sunset sunrise golden red",
    "dusk": "dusk twilight before",
    "night": "night moonlit starry",
}
WATER_WORDS = {"blue": "blue", "green": "green turquoise weed", "brown": "brown muddy silty"}


def _traits(scene: Seascape) -> dict[int, str]:
    pixels = scene.photo.astype(np.float32)
    grey = pixels.mean(-1)
    texture = np.abs(np.diff(grey, axis=0, append=grey[-1:]))
    sky, water, obstacle = (scene.mask == class_id for class_id in (SKY, WATER, OBSTACLE))
    traits = {SKY: WEATHER_WORDS[scene.weather], WATER: "", OBSTACLE: ""}
    if sky.any() and not traits[SKY]:
        if np.median(grey[sky]) > 225:
            traits[SKY] = "white glaring sunlit sun"
        elif np.median(texture[sky]) > 1.3:
            traits[SKY] = "cloudy cloud winter"
        elif (pixels[sky, 2] - pixels[sky, 0]).mean() > 20:
            traits[SKY] = "pale cloudless midday windless"
        else:
            traits[SKY] = "overcast grey"
    if scene.water in WATER_WORDS:
        traits[WATER] = WATER_WORDS[scene.water]
    elif water.any():
        roughness = np.median(texture[water]) / grey[water].mean()
        if (grey[water] > 215).mean() > 0.02:
            traits[WATER] = "glittering sparkling glared foamy capped"
        elif roughness > 0.025:
            traits[WATER] = "rippled choppy rough swept heaving wake pocked"
        else:
            traits[WATER] = "calm glassy smooth still grey icy frozen"
        traits[WATER] += " dark inky" * bool(grey[water].mean() < 60)
    if obstacle.any():
        contrast = grey[obstacle].mean() / grey.mean()
        if grey[obstacle].std() < 0.15 * grey.mean():
            traits[OBSTACLE] = "distant hazy misty"
        elif contrast < 0.7:
            traits[OBSTACLE] = "dark black silhouetted shadowed"
        elif contrast > 0.9:
            traits[OBSTACLE] = "sunlit white bright pale"
    return traits


def captions(scene: Seascape, rng: np.random.Generator, count: int) -> list[str]:
    """The plain class list first, then `count` styled ones."""
    traits, present = _traits(scene), set(np.unique(scene.mask))
    names = [name for index, name in enumerate(["obstacle", "water", "sky"]) if index in present]

    def choose(descriptors: Sequence[str]) -> str:
        of_sky = descriptors in (BANK.scenes, BANK.styles["sky"])
        subject = SKY if of_sky else WATER if descriptors == BANK.styles["water"] else OBSTACLE
        words = set(traits[subject].split())
        return str(rng.choice([one for one in descriptors if words & set(one.split())] or descriptors))

    def nouns() -> list[str]:
        things = rng.choice(OBSTACLE_NOUNS, rng.integers(1, 3)).tolist() * (OBSTACLE in present)
        return [name for name in names if name != "obstacle"] + things

    return [plain_prompt(names, BANK), *(styled_prompt(nouns(), BANK, choose)[0] for _ in range(count))]
