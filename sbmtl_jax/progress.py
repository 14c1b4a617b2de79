"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator

import rich.console
import rich.progress

_SECONDS_BETWEEN_LINES = 30


@contextlib.contextmanager
def progress(task: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each amount of work finished."""
    console = rich.console.Console(stderr=True)
    if console.is_terminal:
        columns = (
            *rich.progress.Progress.get_default_columns(),
            rich.progress.MofNCompleteColumn(),
        )
        with rich.progress.Progress(
            *columns, console=console, transient=True, redirect_stdout=False
        ) as bar:
            identifier = bar.add_task(task, total=total, completed=done)
            yield lambda amount: bar.advance(identifier, amount)
        return

    start = last_line = time.monotonic()
    count = done

    def advance(amount: int) -> None:
        nonlocal count, last_line
        count += amount
        now = time.monotonic()
        if now - last_line > _SECONDS_BETWEEN_LINES and count > done:
            left = datetime.timedelta(
                seconds=round((now - start) * (total - count) / (count - done))
            )
            print(f"{task}: {count}/{total}, {left} left", file=sys.stderr, flush=True)
            last_line = now

    yield advance
