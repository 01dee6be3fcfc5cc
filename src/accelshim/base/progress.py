"""A line on stderr while a compile takes long. `TQDM_DISABLE=1` turns it off."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from tqdm import tqdm

from accelshim.base.thread_state import PerThread

_QUIET_SECONDS = 2.0
_TICK_SECONDS = 0.5


class Progress:
    """One model call's compiles. Nothing shows, and nothing is started, for a call that compiles nothing."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None
        self._done = threading.Event()

    def step(self, text: str) -> None:
        if self._bar is None:
            layout = "accelshim: compiling, {elapsed} so far; {desc}"
            self._bar = tqdm(desc=text, bar_format=layout, delay=_QUIET_SECONDS, leave=False, miniters=0)
            self._ticker = threading.Thread(target=self._tick, args=(self._bar,), daemon=True)
            self._ticker.start()
        self._bar.set_description_str(text, refresh=False)

    def close(self) -> None:
        if self._bar is not None:
            self._done.set()
            self._ticker.join()
            self._bar.close()

    def _tick(self, bar: tqdm) -> None:
        while not self._done.wait(_TICK_SECONDS):
            bar.update(0)


_shown: PerThread[Progress | None] = PerThread(None)


@contextlib.contextmanager
def showing() -> Iterator[Progress]:
    """This thread's progress line, which stays until the outermost of these blocks ends."""
    if _shown.value is not None:
        yield _shown.value
    else:
        with contextlib.closing(Progress()) as progress, _shown.set_to(progress):
            yield progress
