"""The command line. Heavy libraries are imported only by the command that needs them."""

import argparse
import sys
from collections.abc import Sequence

from gmtr_jax.errors import InputError

_MODES = {
    "train": "train or resume, then evaluate",
    "eval": "evaluate a workdir's checkpoint",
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
    return 0


def _experiment(args: argparse.Namespace) -> None:
    from gmtr_jax.config.loading import load_config

    name, config = load_config(args.config, args.overrides)

    from gmtr_jax.training.experiment import run

    run(config, args.workdir or f"runs/{name}", args.mode)
