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
if "PYTEST_XDIST_WORKER" not in os.environ:  # workers share their parent's
    _cache = tempfile.TemporaryDirectory()
    os.environ["GMTR_CACHE_DIR"] = _cache.name

import jax
import pytest

from gmtr_jax import InputError, cli
from gmtr_jax.backbones.pretrained import Pretrained
from gmtr_jax.compilation import keep_compiled_programs
from tests.tiny import tiny_flags

keep_compiled_programs(os.environ["GMTR_CACHE_DIR"])
# Most of the suite's time is the compiler's. JAX 0.10 still has the older code generator, which takes 40% less.
os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ < (0, 11):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"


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
    """A tiny model takes far longer to compile than to run, so these files skip LLVM's optimisations."""
    tiny = re.search("adapter|configs|export|formats|gmtr|hough|lowering|matcher|training", request.path.name)
    with _unoptimised(bool(tiny) and request.node.name != "test_the_quickstart_learns"):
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
            Pretrained(name)
        except InputError as error:
            if "Could not get" not in str(error):
                raise
            pytest.skip(f"needs {name} from Hugging Face")
        return name

    return check


@pytest.fixture
def stored(tmp_path):
    """The folder of what a release wrote, by its version."""

    def unpack(version):
        shutil.unpack_archive(Path(__file__).parent / f"fixtures/release_{version}.zip", tmp_path / version)
        return tmp_path / version

    return unpack


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The workdir of a tiny run of the named config. Tests must not change it."""

    @functools.cache
    def train(name):
        workdir = tmp_path_factory.mktemp(name)
        with _unoptimised(True):
            assert cli.main(["train", f"--workdir={workdir}", *tiny_flags(name)]) == 0
        return workdir

    return train
