"""A lock on the device among processes, which a process's death releases."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Turns:
    """Those who wait to be alone go first. So all who have compiled time, and then the next ones compile."""

    def __init__(self, folder: Path) -> None:
        self._device, self._queue = folder / "device.lock", folder / "queue.lock"

    @contextmanager
    def shared(self) -> Iterator[None]:
        with _locked(self._queue, fcntl.LOCK_EX):
            pass
        with _locked(self._device, fcntl.LOCK_SH):
            yield

    @contextmanager
    def alone(self) -> Iterator[None]:
        with _locked(self._queue, fcntl.LOCK_SH), _locked(self._device, fcntl.LOCK_EX):
            yield


@contextmanager
def _locked(path: Path, kind: int) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, kind)
        yield
