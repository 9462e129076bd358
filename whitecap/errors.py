"""The one exception that users are meant to see."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches


class WhitecapError(Exception):
    """Says what was found, what was needed, and the fix."""


@dataclass(frozen=True)
class Finding:
    """One line of `doctor`'s answer."""

    subject: str
    found: str
    fix: str = ""  # empty where all is well
    blocks: bool = False  # a run would fail


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A hint to append to a message, or nothing where no choice is close."""
    close = get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""
