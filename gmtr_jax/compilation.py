"""Starting JAX for a command, with compiled programs kept on disk so that only a first run waits for the compiler."""

import contextlib
import os
from pathlib import Path

import jax
from jax._src.compilation_cache import decompress_executable

from gmtr_jax.errors import InputError


def cache_folder() -> str:
    """Where prepared data and compiled programs are kept. It can be deleted between runs."""
    return os.environ.get("GMTR_CACHE_DIR") or "~/.cache/gmtr_jax"


def require_devices() -> None:
    """Raises `InputError` if JAX cannot start the platform that it was told to use."""
    try:
        jax.devices()
    except (AssertionError, RuntimeError) as error:  # the first, with no message, if it skipped every platform
        platforms = jax.config.values["jax_platforms"]
        raise InputError(
            f"JAX found no device for JAX_PLATFORMS={platforms}. Unset that, or install the extra "
            f'"cuda", "cuda12" or "tpu" on a machine with such a device. {error}'.strip()
        ) from error


def keep_compiled_programs(cache: str) -> None:
    """Turns on JAX's persistent cache under `cache`, unless the user has set one up."""
    # cuDNN's attention puts the address of its partitioning rule into a program, which no later run would match.
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = Path(cache).expanduser() / "compiled"
        with contextlib.suppress(OSError):  # a cache that cannot be tidied can still be read
            _remove_damaged(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def _remove_damaged(folder: Path) -> None:
    """JAX never replaces a program that a full disk or a crash cut short. Each new one is checked once."""
    stamp = folder / "checked"
    since = stamp.stat().st_mtime_ns if stamp.exists() else 0
    times = {path: path.stat().st_mtime_ns for path in folder.glob("*-cache")}
    for path in (path for path, time in times.items() if time > since):
        try:
            decompress_executable(path.read_bytes())
        except Exception:  # each of JAX's compressors has its own
            path.unlink(missing_ok=True)
    if (newest := max(times.values(), default=0)) > since:
        stamp.touch()
        os.utime(stamp, ns=(newest, newest))
