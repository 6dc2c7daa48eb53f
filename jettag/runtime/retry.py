"""The retry loop for network requests."""

import logging
import math
import time
from collections.abc import Callable, Sequence

from jettag.errors import JettagError

log = logging.getLogger(__name__)


class TransientError(JettagError):
    """A failure that another attempt may not repeat."""


def call_with_retries[T](
    request: Callable[[], T], delays: Sequence[float], *, timeout: float = math.inf, warn: bool = False
) -> T:
    """Call `request` until it does not raise TransientError, at most `len(delays) + 1` times.

    `delays` are the seconds to sleep before each retry. A failure more than `timeout` seconds after the
    first attempt began is not retried. With `warn`, each retry is logged. The last error propagates.
    """
    deadline = time.monotonic() + timeout
    for delay in delays:
        try:
            return request()
        except TransientError as error:
            if time.monotonic() > deadline:
                raise
            if warn:
                log.warning("%s. Trying again in %d s.", error, delay)
        time.sleep(delay)
    return request()
