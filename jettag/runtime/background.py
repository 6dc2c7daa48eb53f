"""Prefetching on other threads, and progress reporting."""

import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing, contextmanager
from threading import Event

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

log = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 30
NOTEBOOK_DELAY_SECONDS = 1  # a notebook keeps an output for each bar, so shorter tasks get none


def prefetch_in_thread[T](items: Generator[T]) -> Generator[T]:
    """Yield `items`, computing the next on another thread while the caller works. None ends the iteration."""
    with closing(items), ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, items, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, items, None)
            yield item


def read_ahead[T](items: Iterable[T], count: int) -> Generator[T]:
    """Yield each of `items` after taking the next `count`, so that any work which they start overlaps."""
    buffer: deque[T] = deque()
    for item in items:
        buffer.append(item)
        if len(buffer) > count:
            yield buffer.popleft()
    yield from buffer


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T], thread_count: int) -> Generator[R]:
    """Yield `function(item)` for each of `items` in order, computing at most `thread_count` in advance."""
    with ThreadPoolExecutor(thread_count) as executor:
        for future in read_ahead((executor.submit(function, item) for item in items), thread_count):
            yield future.result()


@contextmanager
def cancel_on_exit(advance: Callable[[int], None]) -> Iterator[Callable[[int], None]]:
    """Yield a wrapper of `advance` that raises CancelledError after the block, to stop other threads."""
    cancelled = Event()

    def advance_unless_cancelled(amount: int) -> None:
        if cancelled.is_set():
            raise CancelledError
        advance(amount)

    try:
        yield advance_unless_cancelled
    finally:
        cancelled.set()


class ProgressBar:
    """A bar on a terminal or in a notebook. Elsewhere, a log line every LOG_INTERVAL_SECONDS."""

    def __init__(self, title: str, total: float | None, visible: bool) -> None:
        self.title = title
        self.total = total
        self.visible = visible
        self.completed = 0.0
        self.display = Progress(console=Console(stderr=True), transient=True, refresh_per_second=4)
        self._task_id = self.display.add_task(escape(title), total=total)
        self._is_interactive = visible and (
            self.display.console.is_terminal or self.display.console.is_jupyter
        )
        delay = NOTEBOOK_DELAY_SECONDS if self.display.console.is_jupyter else 0
        self._last_line_time = time.monotonic()
        self._display_time = self._last_line_time + delay

    def __call__(self, amount: float) -> None:
        """Advance by `amount`, in the unit of `total`."""
        self.update(self.completed + amount, self.title)

    def update(self, completed: float, title: str) -> None:
        """Set the `completed` amount, and the `title` that is shown with it."""
        self.completed = completed
        if self._is_interactive:
            self.display.update(self._task_id, completed=completed, description=escape(title))
            if time.monotonic() >= self._display_time:
                self.display.start()  # does nothing if it has started
        elif time.monotonic() - self._last_line_time > LOG_INTERVAL_SECONDS:
            amount = f"{completed / self.total:.0%}" if self.total else f"{completed:,.0f}"
            self.print_line(f"{title}: {amount}")

    def print_line(self, text: str) -> None:
        """Print `text` permanently, above the bar."""
        self._last_line_time = time.monotonic()
        if self._is_interactive:
            self.display.console.print(text, markup=False, highlight=False)
        elif self.visible:
            log.info(text)


@contextmanager
def show_progress(title: str, total: float | None, *, visible: bool = True) -> Iterator[ProgressBar]:
    """Yield a ProgressBar that is displayed during the block. `total` is None if it is unknown."""
    bar = ProgressBar(title, total, visible)
    try:
        bar.update(0, title)
        yield bar
    finally:
        if bar.display.live.is_started:
            bar.display.stop()
