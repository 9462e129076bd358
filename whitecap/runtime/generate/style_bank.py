"""Algorithm 1: a prompt from the things in a mask."""

from collections.abc import Callable, Iterable, Sequence

from whitecap.recipes.schema import Prompt

Choose = Callable[[Sequence[str]], str]


def styled_prompt(nouns: Iterable[str], bank: Prompt, choose: Choose) -> tuple[str, list[str]]:
    """One descriptor for each noun and one for the scene, each picked by `choose`. Also the phrases."""
    phrases = [
        f"{choose(bank.styles.get(noun.lower(), bank.styles['other']))} {noun}" for noun in _in_order(nouns, bank)
    ]
    scene = choose(bank.scenes)
    return f"This image contains {_listed(phrases)}, {scene}.", [*phrases, scene]


def plain_prompt(nouns: Iterable[str], bank: Prompt) -> str:
    return f"This image contains {_listed(_in_order(nouns, bank))}."


def _in_order(nouns: Iterable[str], bank: Prompt) -> list[str]:
    rank = {noun: index for index, noun in enumerate(bank.styles)}
    return sorted(set(nouns), key=lambda noun: (rank.get(noun.lower(), len(rank)), noun))


def _listed(phrases: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))
