"""Algorithm 1, a prompt from the classes in a mask, and the test before any long work that none can be too long."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from whitecap.datasets.classes import LabelClass
from whitecap.recipes.schema import GenerateRecipe, Prompt
from whitecap.runtime.diffusion.text import Tokenizer
from whitecap.runtime.generate.condition import DrawnClass, ade20k_groups

Choose = Callable[[Sequence[str]], str]


def prompt_for(drawn: Sequence[DrawnClass], bank: Prompt, rng: np.random.Generator) -> tuple[str, list[str]]:
    """The prompt, and the style phrases in it."""
    if not bank.style_bank:
        return class_list((one.label_class for one in drawn), bank), []
    nouns = (_noun(one, bank) for one in drawn)
    return styled_prompt(nouns, bank, lambda descriptors: descriptors[int(rng.integers(len(descriptors)))])


def styled_prompt(nouns: Iterable[str], bank: Prompt, choose: Choose) -> tuple[str, list[str]]:
    """One descriptor for each noun and one for the scene, each picked by `choose`. Also the phrases."""
    phrases = []
    for noun in _in_order(nouns, bank):
        descriptors = bank.styles.get(noun.lower(), bank.styles["other"])
        phrases.append(f"{choose(descriptors)} {noun}")
    scene = choose(bank.scenes)
    return f"This image contains {_listed(phrases)}, {scene}.", [*phrases, scene]


def plain_prompt(nouns: Iterable[str], bank: Prompt) -> str:
    return f"This image contains {_listed(_in_order(nouns, bank))}."


def class_list(classes: Iterable[LabelClass], bank: Prompt) -> str:
    return plain_prompt((one.noun or one.phrase for one in classes), bank)


def check_prompt_words(bank: Prompt, tokenizer: Tokenizer) -> None:
    tokenizer(bank.negative)
    for noun in bank.styles if bank.style_bank else ():
        tokenizer(_longest([noun], bank, tokenizer))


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
            if unused:
                nouns.append(max(unused, key=lambda noun: tokenizer.count(_longest([noun], bank, tokenizer))))
    tokenizer(_longest(nouns, bank, tokenizer))


def _longest(nouns: Iterable[str], bank: Prompt, tokenizer: Tokenizer) -> str:
    return styled_prompt(nouns, bank, lambda descriptors: max(descriptors, key=tokenizer.count))[0]


def _noun(drawn: DrawnClass, bank: Prompt) -> str:
    if drawn.label_class.noun or drawn.ade20k_class is None:
        return drawn.label_class.noun or drawn.label_class.phrase
    return bank.nouns.get(drawn.ade20k_class, drawn.ade20k_class)


def _in_order(nouns: Iterable[str], bank: Prompt) -> list[str]:
    rank = {noun: index for index, noun in enumerate(bank.styles)}
    return sorted(set(nouns), key=lambda noun: (rank.get(noun.lower(), len(rank)), noun))


def _listed(phrases: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))
