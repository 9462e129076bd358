"""Each sample's prompt, and the proof, before any long work, that none can be too long."""

from collections.abc import Iterable, Sequence

import numpy as np

from whitecap.datasets.classes import LabelClass
from whitecap.recipes.schema import GenerateRecipe, Prompt, Recipe
from whitecap.runtime.diffusion.text import Tokenizer
from whitecap.runtime.generate.condition import DrawnClass, ade20k_groups
from whitecap.runtime.generate.style_bank import plain_prompt, styled_prompt


def prompt_for(things: Sequence[DrawnClass], bank: Prompt, rng: np.random.Generator) -> tuple[str, list[str]]:
    """The prompt, and the style phrases in it."""
    if not bank.style_bank:
        return class_list((thing.label_class for thing in things), bank), []
    nouns = (_noun(thing, bank) for thing in things)
    return styled_prompt(nouns, bank, lambda descriptors: descriptors[int(rng.integers(len(descriptors)))])


def class_list(classes: Iterable[LabelClass], bank: Prompt) -> str:
    return plain_prompt((one.noun or one.phrase for one in classes), bank)


def check_recipe_prompts(recipe: Recipe, tokenizer: Tokenizer) -> None:
    if isinstance(recipe, GenerateRecipe):
        tokenizer(recipe.prompt.negative)
        for noun in recipe.prompt.styles if recipe.prompt.style_bank else ():
            tokenizer(_longest([noun], recipe.prompt, tokenizer))
    else:
        for section in recipe.passes:
            tokenizer(section.prompt)
            tokenizer(section.negative)


def check_longest_prompt(classes: Sequence[LabelClass], recipe: GenerateRecipe, tokenizer: Tokenizer) -> None:
    """For a mask that holds `classes`. Tokens never span words, so the longest parts add up."""
    bank = recipe.prompt
    if not bank.style_bank:
        tokenizer(class_list(classes, bank))
        return
    nouns: list[str] = []
    for one in classes:
        for group in ade20k_groups(one, recipe.condition):
            unused = sorted({_noun(DrawnClass(one, ade20k_class), bank) for ade20k_class in group} - set(nouns))
            nouns += sorted(unused, key=lambda noun: tokenizer.count(_longest([noun], bank, tokenizer)))[-1:]
    tokenizer(_longest(nouns, bank, tokenizer))


def _longest(nouns: Iterable[str], bank: Prompt, tokenizer: Tokenizer) -> str:
    return styled_prompt(nouns, bank, lambda descriptors: max(descriptors, key=tokenizer.count))[0]


def _noun(thing: DrawnClass, bank: Prompt) -> str:
    if thing.label_class.noun or thing.ade20k_class is None:
        return thing.label_class.noun or thing.label_class.phrase
    return bank.nouns.get(thing.ade20k_class, thing.ade20k_class)
