import contextlib
import functools
import os
import re
import shutil
import tempfile
from pathlib import Path

# Before JAX starts: two devices, so that every test of the trainer is data-parallel.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
# A program from JAX's cache runs its collectives in any order, and each blocks one of XLA's threads while it waits.
# With one thread a core, two simulated devices can block them all.
os.environ["PJRT_NPROC"] = "8"
# Some mirrors' settings ask for a timeout of years, on which httpcore2 2.19 raises OverflowError. A day is enough.
if _timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(_timeout), 24 * 60 * 60))
if "PYTEST_XDIST_WORKER" not in os.environ:  # workers share their parent's
    _cache = tempfile.TemporaryDirectory()
    os.environ["GMTR_CACHE_DIR"] = os.environ.get("GMTR_TEST_CACHE_DIR") or _cache.name

import filelock
import jax
import pytest

import gmtr_jax
from gmtr_jax import InputError, cli
from gmtr_jax.api.calls import Model
from gmtr_jax.compilation import keep_compiled_programs
from gmtr_jax.io.weights import read_weights
from tests.tiny import tiny, tiny_flags

keep_compiled_programs(os.environ["GMTR_CACHE_DIR"])
os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1"  # each worker has one core


@contextlib.contextmanager
def _unoptimised(on):
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", on)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(autouse=True)
def compiler(request):
    """A tiny model takes far longer to compile than to run, so only tests that compute much get LLVM's optimiser."""
    computing = request.node.get_closest_marker("optimised") or re.search("discrete|qap|weights", request.path.name)
    with _unoptimised(not computing):
        yield


@pytest.fixture
def real_data():
    """A path under $GMTR_DATA_DIR. Real data cannot be shipped, so without it the test is skipped."""

    def find(relative):
        path = Path(os.environ.get("GMTR_DATA_DIR", "data"), relative)
        if not path.exists():
            pytest.skip(f"needs {relative} in $GMTR_DATA_DIR")
        return path

    return find


@pytest.fixture
def downloaded():
    """Passes a Hugging Face name through, or skips the test if its weights cannot be had."""

    def check(name):
        try:
            read_weights(name)
        except InputError as error:
            if "Could not get" not in str(error):
                raise
            pytest.skip(f"needs {name} from Hugging Face")
        return name

    return check


@pytest.fixture
def quick(monkeypatch):
    """Leaves out the pictures and the StableHLO program, which take much of a tiny run's time."""
    for task in "pair_task.PairTask", "transfer_task.TransferTask":
        monkeypatch.setattr(f"gmtr_jax.training.{task}.plots", lambda *_: {})
    monkeypatch.setattr("gmtr_jax.io.export.serialise", lambda *_: b"")


@pytest.fixture(scope="session")
def untrained():
    """The tiny model of the named config, with its initial weights."""

    @functools.cache
    def build(name, *changes):
        family = tiny(name, changes).model
        with _unoptimised(True):
            return Model(family, jax.jit(family.init)(jax.random.key(0)))

    return build


@pytest.fixture(scope="session")
def trained(tmp_path_factory, worker_id):
    """The workdir of a tiny run of the named config, which all workers share. Tests must not change it."""
    shared = tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent

    def train(name):
        workdir = shared / f"trained_{name}"
        with filelock.FileLock(shared / f"{name}.lock"), _unoptimised(True):
            if not (workdir / "export/config.json").exists():
                assert gmtr_jax.io.export.serialise is gmtr_jax.io.stablehlo.serialise, "ask for it before `quick`"
                assert cli.main(["train", f"--workdir={workdir}", *tiny_flags(name)]) == 0
        return workdir

    return train


@pytest.fixture
def finished(trained, tmp_path):
    """A copy of the tiny quickstart's workdir, at step 4."""
    return shutil.copytree(trained("quickstart"), tmp_path / "run")
