"""One process of a test's cluster: `python -m tests.host JOBS [--coordinator=A --processes=N --process-id=I]`.

JOBS is a JSON list of [config name, changes, workdir]. Pictures and exports are left out, to save time.
"""

import contextlib
import json
import sys
from unittest import mock

from gmtr_jax.training import experiment, sharding
from gmtr_jax.training.hosts import joined
from tests.tiny import tiny_run

if __name__ == "__main__":
    jobs, cluster = sys.argv[1], [flag.split("=")[1] for flag in sys.argv[2:]]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(experiment, "write_export"))
        stack.enter_context(mock.patch.object(sharding, "_SMALLEST_SHARDED", 16))  # a tiny model's arrays too
        for task in experiment.MatchingTask, experiment.TransferTask:
            stack.enter_context(mock.patch.object(task, "plots", return_value={}))
        if cluster:
            stack.enter_context(joined(cluster[0], *map(int, cluster[1:])))
        for name, changes, workdir in json.loads(jobs):
            tiny_run(workdir, name, changes)
