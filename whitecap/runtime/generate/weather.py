"""Weathers: groups of the style bank's phrases that agree with each other."""

from typing import NamedTuple

from whitecap.recipes.schema import GenerateRecipe, Prompt

OTHER = "other"  # the weather of the scenes that no weather lists


class Weather(NamedTuple):
    prompt: Prompt  # the style bank, with only the phrases that fit
    haze: float = 0.0


def weathers_of(recipe: GenerateRecipe) -> dict[str, Weather]:
    """Those that have a scene, and a descriptor for every noun. None without a style bank."""
    bank = recipe.prompt
    if not (recipe.weathers and bank.style_bank):
        return {}
    listed = {phrase.casefold() for one in recipe.weathers.values() for phrase in one.phrases}
    weathers = {}
    for name, settings in recipe.weathers.items():
        own = {phrase.casefold() for phrase in settings.phrases}
        others = listed - own
        scenes = tuple(scene for scene in bank.scenes if scene.casefold() in own)
        styles = {
            noun: tuple(one for one in words if one.casefold() not in others) for noun, words in bank.styles.items()
        }
        if scenes and all(styles.values()):
            weathers[name] = Weather(bank.model_copy(update={"scenes": scenes, "styles": styles}), settings.haze)
    if unlisted := tuple(scene for scene in bank.scenes if scene.casefold() not in listed or not weathers):
        weathers.setdefault(OTHER, Weather(bank.model_copy(update={"scenes": unlisted})))
    return weathers
