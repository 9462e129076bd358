"""Progress on stderr, tables on stdout, and how a command ends."""

import logging
import shlex
import signal
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from whitecap.errors import WhitecapError
from whitecap.progress import Progress, duration, log

LOG_EVERY = 30  # seconds between lines, where stderr is no terminal
STARTED = "whitecap.started"


class Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(printable(record.getMessage()), err=True)


class Commands(click.Group):
    """Turns every fault that a user can mend into one message and a non-zero exit."""

    def invoke(self, ctx: click.Context) -> Any:
        ctx.meta[STARTED] = time.monotonic()
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        log.addHandler(warnings := Warnings())
        try:
            return super().invoke(ctx)
        except (WhitecapError, OSError) as error:
            raise click.ClickException(printable(str(error))) from None
        except KeyboardInterrupt:
            click.echo("\nStopped. Everything recorded is whole, and the same command carries on.", err=True)
            sys.exit(130)
        finally:
            log.removeHandler(warnings)


@contextmanager
def progress_display() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield _log_lines()
        return
    from rich import console, progress

    columns = (*progress.Progress.get_default_columns()[:3], progress.TimeRemainingColumn(elapsed_when_finished=True))
    with progress.Progress(
        *columns, console=console.Console(stderr=True), speed_estimate_period=600, redirect_stdout=sys.stdout.isatty()
    ) as bars:
        tasks: dict[str, progress.TaskID] = {}

        def show(stage: str, done: float, total: float) -> None:
            if stage not in tasks:
                tasks[stage] = bars.add_task(stage)
            bars.update(tasks[stage], completed=done, total=total)

        yield show


def _log_lines() -> Progress:
    began: dict[str, tuple[float, float]] = {}
    last = 0.0

    def show(stage: str, done: float, total: float) -> None:
        nonlocal last
        now = time.monotonic()
        if stage not in began or now - last > LOG_EVERY:
            start, first = began.setdefault(stage, (now, done))
            left = f", {duration((now - start) * (total - done) / (done - first))} left" if done > first else ""
            click.echo(f"{stage}: {int(done)} of {int(total)}{left}", err=True)
            last = now

    return show


def say(text: str) -> None:
    click.echo(printable(text))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [list(headings), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        say("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def began() -> float:
    return float(click.get_current_context().meta[STARTED])


def finish(made: str, *next_command: object) -> None:
    say(f"{made} in {duration(time.monotonic() - began())}.")
    if next_command:
        say(f"Next: {command_line(*next_command)}")


def command_line(*words: object) -> str:
    program = "python cli.py" if Path(sys.argv[0]).name == "cli.py" else "whitecap"
    return f"{program} {shlex.join(map(str, words))}"


def printable(text: str) -> str:
    """File and class names must not steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)
