"""When a search has to stop: after some seconds, or once it is told to."""

import math
import time


class Deadline:
    """Starts counting when it is made. With no `seconds`, only `expire` ends it."""

    def __init__(self, seconds: float | None = None) -> None:
        self._end = math.inf if seconds is None else time.monotonic() + seconds

    def remaining_s(self) -> float:
        """Zero once expired; inf if there is no time limit."""
        return max(0.0, self._end - time.monotonic())

    def expired(self) -> bool:
        return time.monotonic() >= self._end

    def expire(self) -> None:
        """End it now. It takes no lock, so a signal handler or any thread may call it."""
        self._end = -math.inf
