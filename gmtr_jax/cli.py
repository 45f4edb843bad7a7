"""The command line. Heavy libraries are imported only by the command that needs them."""

import argparse
import contextlib
import sys
from collections.abc import Sequence

from gmtr_jax.errors import InputError

_MODES = {
    "train": "train or resume, then evaluate and export",
    "eval": "evaluate a workdir's checkpoint",
    "export": "write a workdir's checkpoint as an export",
}


def main(argv: Sequence[str] | None = None) -> int:
    """The `gmtr` command."""
    parser = argparse.ArgumentParser(prog="gmtr", description="Match keypoints between images.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for mode, summary in _MODES.items():
        command = commands.add_parser(mode, help=summary, description=summary, allow_abbrev=False)
        add_experiment_flags(command)
        command.set_defaults(mode=mode)
    return execute(parser, argv)


def add_experiment_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, help="a config file, or the name of a shipped one")
    parser.add_argument("--workdir", help="where checkpoints and results go (default: runs/<config name>)")
    parser.add_argument(
        "--step", type=int, help="the checkpoint to evaluate or export (default: the reported one)"
    )
    hosts = parser.add_argument_group("several hosts")
    hosts.add_argument("--distributed", action="store_true", help="join a TPU pod or a Slurm job")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="or name process 0's address,")
    hosts.add_argument("--processes", type=int, help="the number of processes")
    hosts.add_argument("--process-id", type=int, help="and this one's number")
    parser.epilog = "Change any setting with --config.KEY=VALUE, for example --config.train.steps=100."
    parser.set_defaults(command=_experiment)


def execute(parser: argparse.ArgumentParser, argv: Sequence[str] | None = None) -> int:
    """Runs the parsed command and returns its exit status. Bad input gets a message, not a traceback."""
    args, rest = parser.parse_known_args(argv)
    args.overrides = {}
    while rest:
        flag, has_value, value = rest.pop(0).partition("=")
        if not flag.startswith("--config.") or "config" not in args:
            parser.error(f"unrecognized argument: {flag}")
        if not has_value:
            value = rest.pop(0) if rest and not rest[0].startswith("--") else "true"
        args.overrides[flag.removeprefix("--config.")] = value
    try:
        args.command(args)
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _experiment(args: argparse.Namespace) -> None:
    from gmtr_jax.config.loading import load_config

    name, config = load_config(args.config, args.overrides)

    from gmtr_jax.training.experiment import run
    from gmtr_jax.training.hosts import joined

    cluster = args.coordinator, args.processes, args.process_id
    with joined(*cluster) if args.distributed or cluster != (None,) * 3 else contextlib.nullcontext():
        run(config, args.workdir or f"runs/{name}", args.mode, args.step)
