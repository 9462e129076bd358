"""Progress on stderr, tables on stdout, and how a command ends."""

import io
import logging
import os
import shlex
import signal
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from whitecap.errors import WhitecapError
from whitecap.progress import Progress, duration, log

LOG_EVERY = 5  # seconds between lines, where stderr is no terminal
WIDEST_TABLE = 10_000  # columns, so that no row is wrapped
STARTED = "whitecap.started"


class Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


class Commands(click.Group):
    """Turns every fault that a user can mend into one message and a non-zero exit."""

    def invoke(self, ctx: click.Context) -> Any:
        ctx.meta[STARTED] = time.monotonic()
        for name in ("SIGTERM", "SIGHUP"):
            if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:  # as under nohup
                signal.signal(getattr(signal, name), signal.default_int_handler)
        warnings = Warnings()
        log.addHandler(warnings)
        try:
            return super().invoke(ctx)
        except (WhitecapError, OSError) as error:
            raise click.ClickException(printable(str(error))) from None
        except KeyboardInterrupt:
            with suppress(KeyboardInterrupt):
                note("\nStopped. Everything recorded is whole, and the same command carries on.")
            sys.exit(130)
        finally:
            log.removeHandler(warnings)


def note(text: str) -> None:
    """A line on stderr. If its reader has gone, the command stops as it does on a hang-up."""
    with _stopping_if_closed():
        click.echo(printable(text), err=True)


@contextmanager
def _stopping_if_closed() -> Iterator[None]:
    try:
        yield
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # or Python would fail to flush it at exit
        raise KeyboardInterrupt from None


@contextmanager
def progress_display() -> Iterator[Progress]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield _log_lines()
        return
    from rich import console, progress

    columns = (*progress.Progress.get_default_columns()[:3], progress.TimeRemainingColumn(elapsed_when_finished=True))
    terminal = console.Console(stderr=True)
    bars = progress.Progress(*columns, console=terminal, speed_estimate_period=600, redirect_stdout=sys.stdout.isatty())
    tasks: dict[str, progress.TaskID] = {}

    def show(stage: str, done: float, total: float) -> None:
        if stage not in tasks:
            with _stopping_if_closed():
                tasks[stage] = bars.add_task(stage)
        bars.update(tasks[stage], completed=done, total=total)

    bars.start()
    try:
        yield show
    finally:
        with _stopping_if_closed():  # after a hang-up there is no terminal
            bars.stop()


def _log_lines() -> Progress:
    began: dict[str, tuple[float, float]] = {}
    last = 0.0

    def show(stage: str, done: float, total: float) -> None:
        nonlocal last
        now = time.monotonic()
        if stage not in began or now - last > LOG_EVERY:
            start, first = began.setdefault(stage, (now, done))
            left = f", {duration((now - start) * (total - done) / (done - first))} left" if done > first else ""
            note(f"{stage}: {int(done)} of {int(total)}{left}")
            last = now

    return show


def say(text: str) -> None:
    click.echo(printable(text))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False)
    for heading in headings:
        grid.add_column(Text(printable(heading)))
    for row in rows:
        grid.add_row(*(Text(printable(str(cell))) for cell in row))  # as Text, so that no name is read as markup
    Console(file=(text := io.StringIO()), width=WIDEST_TABLE, color_system=None).print(grid)
    for line in text.getvalue().splitlines():
        click.echo(line.rstrip())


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
