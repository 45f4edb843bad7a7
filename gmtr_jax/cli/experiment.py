"""`gmtr train`, `eval`, `export`, `check` and `import-chm`."""

import argparse
import contextlib
import datetime
from typing import Any

from gmtr_jax.errors import InputError

_ROW = "{:<18}{:<11}{:<13}{:>9}{:>10}  {:<12}{}"
_RESTORED = {True: "restored", False: "DAMAGED", None: "not tried"}


def run(args: argparse.Namespace) -> None:
    from gmtr_jax.training import experiment

    with _on_all_hosts(args):
        experiment.run(args.config, args.workdir, args.mode, args.step, args.overrides)


def check(args: argparse.Namespace) -> None:
    from gmtr_jax.compilation import require_devices
    from gmtr_jax.hardware import idle_accelerator
    from gmtr_jax.training import check
    from gmtr_jax.training.hosts import is_chief
    from gmtr_jax.training.report import devices_in_words
    from gmtr_jax.training.resolve import Resolved, with_weights, without_workdir

    def show(line: str) -> None:
        if is_chief():
            print(line, flush=True)

    with _on_all_hosts(args):
        require_devices()
        experiment = without_workdir(args.config or "quickstart", args.overrides)
        show(f"Devices: {devices_in_words()}. Relative errors, against plain float32:\n")
        show(_ROW.format("Model", "Precision", "Attention", "Forward", "Backward", "Checkpoint", "Result"))
        findings = []
        for finding in check.check_all(experiment.runtime, args.workdir):
            forward, backward, _ = finding.comparison
            cells = *finding[:3], f"{forward:.1e}", f"{backward:.1e}", _RESTORED[finding.restored]
            show(_ROW.format(*cells, "ok" if finding.passed else "MISMATCH"))
            findings.append(finding)
        if any(finding.restored is None for finding in findings):
            show("\nTo try checkpoints too, give a --workdir that all hosts share.")
        if message := idle_accelerator():
            show(f"\n{message}")
        if failures := [_advice(finding) for finding in findings if not finding.passed]:
            raise InputError("\n".join(failures))
        if args.config:
            try:
                experiment, _ = with_weights(Resolved(experiment, None))
            except InputError as error:
                show(f"\n{error}\nWithout them, the timing is of that backbone at the size of its paper.")
            show(f"\n{_duration(experiment.train, check.time_step(experiment))}")


def _advice(finding: Any) -> str:
    if not finding.comparison.problem:
        return f"{finding.model}: a checkpoint did not come back as it was saved. Try another --workdir."
    remedy = (
        f"Avoid that with {finding.remedy}" if finding.remedy else "No setting avoids that; check the driver and JAX"
    )
    return f"{finding.model}: {finding.comparison.problem}. {remedy}."


def _duration(train: Any, timing: Any) -> str:
    memory = "" if timing.gibibytes is None else f", and {timing.gibibytes:.2f} GiB of memory on each device"
    length = datetime.timedelta(seconds=round(timing.seconds * train.steps))
    return (
        f"A step with a batch of {train.batch_size} takes {1000 * timing.seconds:,.1f} ms{memory}.\n"
        f"The run's {train.steps:,} steps would take {length} (h:mm:ss), besides compilation, data and evaluation."
    )


def import_chm(args: argparse.Namespace) -> None:
    from gmtr_jax.compilation import require_devices
    from gmtr_jax.io.import_chm import import_chm

    require_devices()
    import_chm(args.file, args.folder)
    print(f"Exported to {args.folder}")


def _on_all_hosts(args: argparse.Namespace) -> contextlib.AbstractContextManager[None]:
    from gmtr_jax.training.hosts import joined

    cluster = args.coordinator, args.processes, args.process_id
    several = args.distributed or any(flag is not None for flag in cluster)
    return joined(*cluster) if several else contextlib.nullcontext()
