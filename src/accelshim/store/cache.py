"""The disk cache: checksummed entries, written atomically, evicted oldest first.

Nothing that goes wrong here stops a run. A damaged entry is a miss, and an entry that cannot be written is rebuilt by
the next process; each warns once.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import filelock
import platformdirs

from accelshim.base.errors import AccelWarning, OptionError

_MAGIC = b"accelshim-cache\n"
_OURS = re.compile(r"[a-z]+-[0-9a-f]{40}\.(entry|lock|\w+\.partial)")
_DEFAULT_LIMIT_MB = 2048
_LOCK_SECONDS = 300  # an owner that is alive but stuck delays the others by this much, and then they build too
_ABANDONED_SECONDS = 3600


def default_folder() -> Path:
    return Path(os.environ.get("ACCELSHIM_CACHE_DIR") or platformdirs.user_cache_dir("accelshim")).expanduser()


def _limit_bytes() -> int:
    text = os.environ.get("ACCELSHIM_CACHE_LIMIT_MB", "").strip() or str(_DEFAULT_LIMIT_MB)
    if not text.isdecimal() or int(text) == 0:
        raise OptionError(f"ACCELSHIM_CACHE_LIMIT_MB={text!r} is not valid: give a whole number of megabytes above 0.")
    return int(text) << 20


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()  # the name is in it, so a renamed entry is damaged


def _unwrap(name: str, data: bytes) -> bytes | None:
    payload = data[len(_MAGIC) + 32 :]
    return payload if data.startswith(_MAGIC + _checksum(name, payload)) else None


class Cache:
    """Bytes by `kind` (lower-case letters) and `key` (any text). Threads and processes may share a folder.

    `given` entries, a package's, are found before the folder's.
    """

    def __init__(
        self, folder: str | os.PathLike[str] | None = None, given: Mapping[tuple[str, str], bytes] | None = None
    ) -> None:
        self.given = given or {}
        self.folder = (Path(folder).expanduser() if folder else default_folder()).absolute()
        self.limit = _limit_bytes()
        self._warned: set[str] = set()
        self._written = self.limit  # bytes since the last eviction; the first write checks the size
        self._check_folder()

    def get(self, kind: str, key: str) -> bytes | None:
        if (kind, key) in self.given:
            return self.given[kind, key]
        path = self._path(kind, key)
        try:
            payload = _unwrap(path.name, path.read_bytes())
        except OSError:
            return None
        if payload is None:
            self._warn("damaged", f"The cache in {self.folder} has damaged entries; they are being rebuilt.")
        with contextlib.suppress(OSError):
            os.utime(path)  # an entry's age counts from its last use
        return payload

    def put(self, kind: str, key: str, payload: bytes) -> None:
        path = self._path(kind, key)
        try:
            self._create_folder()
            handle, partial = tempfile.mkstemp(".partial", path.stem + ".", self.folder)
            try:
                with os.fdopen(handle, "wb") as file:
                    file.write(_MAGIC + _checksum(path.name, payload) + payload)
                os.replace(partial, path)
            finally:
                Path(partial).unlink(missing_ok=True)
            self._written += len(payload)
            if self._written > self.limit // 20:
                self._evict()
        except OSError as error:
            self._warn(
                "unwritable", f"The cache in {self.folder} cannot be written ({error}); each start will be cold."
            )

    def fetch(self, kind: str, key: str, build: Callable[[], bytes]) -> bytes:
        """The entry, built if it is missing. Of several callers at once, one builds and the others wait for it."""
        if (payload := self.get(kind, key)) is None:
            with self.lock(kind, key):
                if (payload := self.get(kind, key)) is None:
                    self.put(kind, key, payload := build())
        return payload

    @contextlib.contextmanager
    def lock(self, kind: str, key: str) -> Iterator[None]:
        """Exclude others from one entry, where the folder allows. The system frees the lock when its owner dies."""
        lock = filelock.FileLock(self._path(kind, key).with_suffix(".lock"), timeout=_LOCK_SECONDS, mode=0o600)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):
                self._create_folder()
                stack.enter_context(lock)
            yield

    def entries(self) -> list[Path]:
        return [path for path in self._files() if path.suffix == ".entry"]

    def damaged(self) -> list[Path]:
        return [path for path in self.entries() if _unwrap(path.name, path.read_bytes()) is None]

    def clear(self) -> None:
        """Remove our files, and nothing else that the folder holds."""
        for path in self._files():
            path.unlink(missing_ok=True)

    def _files(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("*") if _OURS.fullmatch(path.name) and path.is_file())

    def _path(self, kind: str, key: str) -> Path:
        return self.folder / f"{kind}-{hashlib.sha256(key.encode()).hexdigest()[:40]}.entry"

    def _create_folder(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _check_folder(self) -> None:
        try:
            mode = self.folder.stat().st_mode
        except OSError:
            return
        if not stat.S_ISDIR(mode):
            raise OptionError(f"The cache folder {self.folder} is a file. Name a folder.")
        if os.name == "posix" and mode & stat.S_IWOTH:
            raise OptionError(
                f"Anyone can write to the cache folder {self.folder}, and it holds native code that this process "
                "would run. Name a private folder, or run `chmod o-w` on this one."
            )

    def _evict(self) -> None:
        self._written = 0
        found = []
        for path in self._files():
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                if path.suffix == ".entry":
                    found.append((status.st_mtime_ns, status.st_size, path))
                elif time.time() - status.st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
        excess = sum(size for _, size, _ in found) - self.limit * 19 // 20
        for _, size, path in sorted(found):
            if excess <= 0:
                break
            path.unlink(missing_ok=True)
            excess -= size

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, AccelWarning, stacklevel=2)
