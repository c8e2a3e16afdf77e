"""A progress bar on standard error, shown on a terminal once the work has taken a while."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

_DELAY_SECONDS = 1.0
_one_bar = threading.Lock()  # a terminal has room for one


def is_terminal() -> bool:
    return bool(sys.stderr and sys.stderr.isatty())


@contextlib.contextmanager
def progress_bar(
    total: int, description: str, num_done: int = 0, delay: float | None = None
) -> Iterator[Callable[[float], None]]:
    """Yields a function to call with each amount that is finished. The bar appears after `delay` seconds, or one."""
    if total < 2 or not is_terminal() or not _one_bar.acquire(blocking=False):
        yield lambda amount: None
        return
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(_one_bar.release)
        from rich import console, progress  # slow to import

        columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
        bar = progress.Progress(*columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False)
        task = bar.add_task(description, total=total, completed=num_done)
        timer = threading.Timer(_DELAY_SECONDS if delay is None else delay, bar.start)
        timer.start()
        try:
            yield lambda amount: bar.advance(task, amount)
        finally:
            timer.cancel()
            timer.join()
            bar.live.stop()
