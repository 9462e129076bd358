"""The command line: the only code that prints or exits."""

from whitecap.cli.commands import main

__all__ = ["main"]
