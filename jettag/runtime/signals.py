"""Handlers that turn a scheduler's signals into an orderly stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from jettag.errors import RunStopped

SCHEDULER_SIGNALS = signal.SIGUSR1, signal.SIGTERM


class _SignalInterrupt(BaseException):
    """Not an Exception, so that no reader reports it as a damaged file."""


@contextmanager
def raise_on_signal(run_directory: Path) -> Iterator[None]:
    """Raise RunStopped as soon as a scheduler's signal arrives. For work that has no state to save."""

    def raise_interrupt(signal_number: int, frame: Any) -> None:
        raise _SignalInterrupt

    try:
        with _install_handler(raise_interrupt, *SCHEDULER_SIGNALS):
            yield
    except _SignalInterrupt:
        raise RunStopped(f"{run_directory}: stopped by a signal. Run it again to resume.") from None


@contextmanager
def defer_signals() -> Iterator[threading.Event]:
    """Yield an event that a scheduler's signal or Ctrl-C sets. A second Ctrl-C raises KeyboardInterrupt."""
    stop_requested = threading.Event()

    def request_stop(signal_number: int, frame: Any) -> None:
        if signal_number == signal.SIGINT and stop_requested.is_set():
            raise KeyboardInterrupt
        stop_requested.set()

    with _install_handler(request_stop, *SCHEDULER_SIGNALS, signal.SIGINT):
        yield stop_requested


@contextmanager
def _install_handler(handler: Callable[[int, Any], None], *signals: signal.Signals) -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other thread may set handlers
            for signal_number in signals:
                stack.callback(signal.signal, signal_number, signal.signal(signal_number, handler))
        yield
