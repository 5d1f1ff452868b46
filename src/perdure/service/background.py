"""Work that goes on in the background, and leaves most of the time to requests."""

import threading
import time
import warnings
from collections.abc import Callable

from perdure.errors import PerdureError, PerdureWarning

GoOn = Callable[[], bool]


class Worker:
    """A thread that calls `work` again and again, and rests for longer than each call took.

    `work` gets a function that tells whether to go on, so that a long call can end early.
    """

    def __init__(self, work: Callable[[GoOn], object], pause: float) -> None:
        self._work, self._pause = work, pause
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        rest, last_trouble = 0.0, None
        while not self._stopping.wait(rest):
            started = time.monotonic()
            try:
                self._work(lambda: not self._stopping.is_set())
                last_trouble = None
            except (PerdureError, OSError) as error:
                if str(error) != last_trouble and not self._stopping.is_set():
                    warnings.warn(str(error), PerdureWarning, stacklevel=1)
                last_trouble = str(error)
            rest = max(self._pause, 2 * min(time.monotonic() - started, 5))
