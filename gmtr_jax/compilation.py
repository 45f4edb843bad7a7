"""Keeps compiled programs on disk, so that only a first run waits for the compiler."""

import os
from pathlib import Path

import jax


def cache_folder() -> str:
    """Where prepared data and compiled programs are kept. It can be deleted between runs."""
    return os.environ.get("GMTR_CACHE_DIR") or "~/.cache/gmtr_jax"


def keep_compiled_programs(cache: str) -> None:
    """Turns on JAX's persistent cache under `cache`, unless the user has set one up."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(Path(cache).expanduser() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
