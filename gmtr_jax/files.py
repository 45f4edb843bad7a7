"""Writing files, local or in a bucket, so that no reader and no crash meets half of one."""

import contextlib
import uuid
from collections.abc import Iterator

import fsspec.config
from etils import epath

# By default gcsfs remembers a bucket's listings for good, and would miss what other hosts write.
fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)


def in_bucket(path: epath.PathLike) -> bool:
    """A bucket has no locks, cannot append, and renames by copying."""
    return "://" in str(path)


@contextlib.contextmanager
def whole_file(path: epath.PathLike) -> Iterator[epath.Path]:
    """A place to write, which replaces `path` when the block succeeds."""
    path = epath.Path(path)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: epath.PathLike, content: str | bytes) -> None:
    with whole_file(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
