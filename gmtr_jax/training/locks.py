"""One run at a time in a workdir."""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from gmtr_jax.errors import InputError
from gmtr_jax.files import in_bucket, write_whole

LEASE_SECONDS = 10.0


@contextlib.contextmanager
def exclusive(workdir: epath.Path) -> Iterator[None]:
    """Holds the workdir for the block. A run that dies, however it does, lets go."""
    workdir.mkdir(parents=True, exist_ok=True)
    try:
        with lease(workdir / ".lease") if in_bucket(workdir) else filelock.FileLock(workdir / ".lock", timeout=0):
            yield
    except filelock.Timeout:
        raise InputError(f"{workdir} is in use by another run. Stop it, or choose another --workdir.") from None


@contextlib.contextmanager
def lease(path: epath.Path) -> Iterator[None]:
    """A lock for buckets, which have none: a file that its holder keeps rewriting."""

    def content() -> str:
        return path.read_text() if path.exists() else ""

    if before := content():
        time.sleep(3 * LEASE_SECONDS)
        if content() not in (before, ""):
            raise filelock.Timeout(str(path))
    write_whole(path, mine := uuid.uuid4().hex)
    time.sleep(LEASE_SECONDS / 5)  # of two runs that start together, the later write wins
    if content() != mine:
        raise filelock.Timeout(str(path))

    def renew() -> None:
        while not done.wait(LEASE_SECONDS):
            with contextlib.suppress(OSError):  # one missed renewal is harmless
                write_whole(path, uuid.uuid4().hex)

    done, thread = threading.Event(), threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        path.unlink(missing_ok=True)
