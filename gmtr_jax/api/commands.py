"""`gmtr match` and `gmtr transfer`: from file names to a table, a file and a picture."""

import argparse
import csv
import io
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gmtr_jax.api import calls as api
from gmtr_jax.api.results import Answer, plot
from gmtr_jax.compilation import cache_folder, keep_compiled_programs
from gmtr_jax.errors import InputError
from gmtr_jax.files import write_whole

MAX_PLOTTED = 24  # pairs in one picture


def match(args: argparse.Namespace) -> None:
    inputs = args.image_a, args.points_a, args.image_b, args.points_b
    _prepare(args, inputs)
    _report(args, [api.match(*inputs, args.model, box_a=args.box_a, box_b=args.box_b)])


def transfer(args: argparse.Namespace) -> None:
    _prepare(args, [args.image_a, args.points_a, *args.image_b])
    if args.box_b and len(args.image_b) > 1:
        raise InputError("--box-b describes one image, but there are several.")
    if args.plot and len(args.image_b) > MAX_PLOTTED:
        raise InputError(f"--plot shows at most {MAX_PLOTTED} images.")
    model, answers, failures = args.model and api.load(args.model), [], []
    for image in args.image_b:
        try:
            answers.append(api.transfer(args.image_a, args.points_a, image, model, box_a=args.box_a, box_b=args.box_b))
        except InputError as error:
            failures.append(str(error))
    if answers:  # one bad photo does not cost the others their answers
        _report(args, answers)
    if failures:
        raise InputError("\n".join(dict.fromkeys(failures)))


def _prepare(args: argparse.Namespace, inputs: Sequence[str]) -> None:
    """Refuses outputs that cannot or must not be written, before any work."""
    for name in inputs:
        if not Path(name).expanduser().exists():
            raise InputError(f"There is no file {name}.")
    for flag, endings in ("out", (".json", ".csv")), ("plot", (".png", ".jpg", ".jpeg", ".pdf", ".svg")):
        if (path := getattr(args, flag)) is None:
            continue
        if path.suffix.lower() not in endings:
            raise InputError(f"--{flag} must end in {' or '.join(endings)}, unlike {path}.")
        if path.exists() and any(path.samefile(Path(name).expanduser()) for name in inputs):
            raise InputError(f"--{flag} would overwrite the input {path}.")
        path.parent.mkdir(parents=True, exist_ok=True)
    keep_compiled_programs(cache_folder())


def _report(args: argparse.Namespace, answers: Sequence[Answer]) -> None:
    rows = [row for answer in answers for row in answer.rows()]
    if args.out is None:
        sys.stdout.write(_as_csv(answers[0].COLUMNS, rows))
    elif args.out.suffix.lower() == ".csv":
        write_whole(args.out, _as_csv(answers[0].COLUMNS, rows))
    else:
        write_whole(args.out, json.dumps(rows, indent=2) + "\n")
    if args.plot:
        plot(answers, args.plot)


def _as_csv(columns: Sequence[str], rows: Sequence[dict[str, Any]]) -> str:
    def as_text(cell: Any) -> Any:  # a spreadsheet would run these as formulas
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    file = io.StringIO()
    file.write(",".join(columns) + "\n")
    csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerows(
        map(as_text, row.values()) for row in rows
    )
    return file.getvalue()
