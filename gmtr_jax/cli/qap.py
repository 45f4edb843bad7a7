"""`gmtr qap`."""

import argparse

import numpy as np

from gmtr_jax.api.qap import solve_lawler, solve_qap
from gmtr_jax.compilation import cache_folder, keep_compiled_programs, require_devices
from gmtr_jax.errors import InputError
from gmtr_jax.graphs.qaplib import read_matrices


def solve(args: argparse.Namespace) -> None:
    """Prints a solution in QAPLIB's format: the size and the cost, then the permutation, counted from 1."""
    require_devices()
    keep_compiled_programs(cache_folder())
    if args.file.suffix.lower() == ".npy":
        try:
            affinity = np.load(args.file, mmap_mode="r", allow_pickle=False)
        except (EOFError, ValueError):
            raise InputError(f"{args.file} is not a NumPy file of plain numbers.") from None
        found = solve_lawler(affinity, None, args.seconds, args.seed, args.model)
    else:
        a, b = read_matrices(args.file)
        found = solve_qap(a, b, args.seconds, args.seed, args.model)
    print(len(found.permutation), found.cost)
    print(*found.permutation + 1)
