"""Real processes on the loopback address: layouts agree, and neither kills nor deaths lose or hang a run.

For the long version, set GMTR_TEST_KILLS=20.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from etils import epath
from flax.traverse_util import flatten_dict

import gmtr_jax
from gmtr_jax.training import checkpoints
from gmtr_jax.training.hosts import HEARTBEAT_SECONDS
from tests.tiny import logged, results, tiny_flags

pytestmark = pytest.mark.slow

QUICK_COMPILER = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "true"}
LONG = pytest.mark.skipif("GMTR_TEST_KILLS" not in os.environ, reason="only in the long version")
MODELS = ["quickstart", "chm_quickstart"]
# 144 images leave 6 test pairs, which no layout's batches divide. CHMNet's rates are the paper's.
SETTINGS = {"data.images": 144, "train.rate": 1e-3, "train.backbone_rate": 1e-5}


@contextlib.contextmanager
def cluster(jobs, processes=1, devices=1):
    """Runs a list of jobs for `tests.host`, or a module with its flags."""
    module = jobs if isinstance(jobs[0], str) else ["tests.host", json.dumps(jobs, default=str)]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    hosts = [
        subprocess.Popen(
            [sys.executable, "-m", *module]
            + ([f"--coordinator={address}", f"--processes={processes}", f"--process-id={i}"] if processes > 1 else []),
            env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), **QUICK_COMPILER},
            cwd=Path(__file__).parents[1],
        )
        for i in range(processes)
    ]
    try:
        yield hosts
    finally:
        for host in hosts:
            host.kill()
            host.wait()


def finish(jobs, processes=1, devices=1):
    with cluster(jobs, processes, devices) as hosts:
        assert [host.wait(600) for host in hosts] == [0] * processes


def wait_until(condition, hosts):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline and all(host.poll() is None for host in hosts)
        time.sleep(0.002)


def newest(workdir):
    return max(checkpoints.saved_steps(epath.Path(workdir / "checkpoints")), default=0)


def assert_same_run(workdir, expected):
    assert logged(workdir) == pytest.approx(logged(expected), abs=1e-4)
    found, wanted = (flatten_dict(results(x) | {"setup": {}, "per_keypoint": {}}) for x in (workdir, expected))
    assert found == pytest.approx(wanted, abs=1e-4) and found["pairs",] == 6


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    finish([(name, SETTINGS, folder / name) for name in MODELS])
    return folder


@pytest.mark.parametrize(
    ("processes", "devices", "cases"),
    [
        (2, 2, [("quickstart", False), ("chm_quickstart", True)]),  # the next test shards the quickstart
        pytest.param(2, 2, [("quickstart", True), ("chm_quickstart", False)], marks=LONG),
        pytest.param(1, 4, [(name, sharded) for name in MODELS for sharded in (False, True)], marks=LONG),
    ],
)
def test_every_layout_gives_the_same_losses_and_results(alone, tmp_path, processes, devices, cases):
    jobs = [(name, SETTINGS | {"train.shard_parameters": x}, tmp_path / f"{name}{x}") for name, x in cases]
    finish(jobs, processes, devices)
    for name, _, workdir in jobs:
        assert_same_run(workdir, alone / name)
        assert len([*(workdir / "tensorboard").iterdir()]) == 1


def test_a_run_saved_on_two_hosts_resumes_on_one(alone, tmp_path):
    """The first half is the real command to its end, with validation, pictures, export and shared data."""
    settings = SETTINGS | {"train.validate_every": 2, "data.shared": tmp_path / "shared"}
    flags = tiny_flags("quickstart", settings | {"train.steps": 2, "train.shard_parameters": True})
    with cluster(["experiments.main", f"--workdir={tmp_path}", *flags], 2, 2) as hosts:
        assert [host.wait(600) for host in hosts] == [0, 0]
    assert gmtr_jax.load(tmp_path).family.PROBLEM == "matching" and (tmp_path / "matches.png").exists()
    finish([("quickstart", settings, tmp_path)], 1, 2)
    assert logged(tmp_path) == pytest.approx(logged(alone / "quickstart"), abs=1e-4)


def test_the_check_spans_hosts(tmp_path, capfd):
    with cluster(["gmtr_jax.cli", "check", f"--workdir={tmp_path}"], 2, 2) as hosts:
        assert [host.wait(600) for host in hosts] == [0, 0]
    said = capfd.readouterr().out
    assert said.count("4 x cpu of 2 processes") == 1 and said.count("restored    ok") == 5


def test_a_killed_run_ends_with_the_same_bits(tmp_path):
    kills, rng, broken = int(os.environ.get("GMTR_TEST_KILLS", 2)), np.random.default_rng(0), tmp_path / "broken"
    steps = 20 * kills
    settings = SETTINGS | {"train.steps": steps, "train.checkpoint_every": 4}
    finish([("quickstart", settings, tmp_path / "whole")])
    for kill in range(kills):
        with cluster([("quickstart", settings, broken)]) as hosts:
            start = newest(broken)
            wait_until(lambda start=start: newest(broken) > start, hosts)
            if kill % 2:
                time.sleep(rng.uniform(0, 0.15))
            else:  # in the middle of a save
                wait_until(lambda: any((broken / "checkpoints").glob("*tmp*")), hosts)
                time.sleep(rng.uniform(0, 0.02))
    assert newest(broken) < steps
    finish([("quickstart", settings, broken)])
    ends = (checkpoints.read(epath.Path(tmp_path / name / f"checkpoints/{steps}")) for name in ("broken", "whole"))
    jax.tree.map(np.testing.assert_array_equal, *ends)
    assert logged(broken) == logged(tmp_path / "whole")


@pytest.mark.parametrize(
    ("victim", "number"), [(0, signal.SIGKILL), pytest.param(1, signal.SIGKILL, marks=LONG), (1, signal.SIGTERM)]
)
def test_one_hosts_end_ends_the_other(tmp_path, victim, number):
    with cluster(
        [("quickstart", SETTINGS | {"train.steps": 10**6, "train.checkpoint_every": 5}, tmp_path)], 2, 2
    ) as hosts:
        wait_until(lambda: newest(tmp_path), hosts)
        hosts[victim].send_signal(number)
        status = hosts[1 - victim].wait(2 * HEARTBEAT_SECONDS)
        if number == signal.SIGTERM:
            assert (status, hosts[victim].wait(60), newest(tmp_path)) == (0, 0, max(logged(tmp_path)))
        else:
            assert status != 0
    assert checkpoints.newest_state(epath.Path(tmp_path), tidy=False).step == newest(tmp_path)
