"""Trains and evaluates a config: `python -m experiments.main --config=configs/quickstart.py`."""

import argparse
import sys

from gmtr_jax import cli

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m experiments.main", description=__doc__, allow_abbrev=False)
    parser.add_argument("--mode", choices=["train", "eval", "export"], default="train")
    cli.add_experiment_flags(parser)
    sys.exit(cli.execute(parser))
