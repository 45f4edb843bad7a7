"""Transferring points between pairs of photos."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gmtr_jax.api.pairs import Item, Pair, in_chunks, padded, padded_length, visible
from gmtr_jax.api.results import Answer
from gmtr_jax.api.runner import Opened, Runner, Sight
from gmtr_jax.hardware import images_at_once, transfers_at_once
from gmtr_jax.hough.flow import Transfer
from gmtr_jax.io.points import Points

_GROWTH = 4  # of the padded lengths
_SQUASHED = 0.5  # the weight of an answer from a whole panorama, whose cells are far apart
_WITNESSES = 6  # the side of a grid of extra points, whose mean confidence says how well two windows belong together


class Job(NamedTuple):
    """Some of a pair's points, from one view of its source to one of its target."""

    answer: Answer  # which it improves
    merits: np.ndarray  # of that answer's points so far
    source: Sight
    target: Sight
    rows: np.ndarray  # of the given points
    points: np.ndarray  # these in the source's frame, followed by any witnesses
    weight: float = 1.0


def transfer_pairs(runner: Runner, items: Sequence[Item], pairs: Sequence[Pair]) -> list[Answer]:
    answers = []
    for chunk, opened in in_chunks(runner, items, pairs):
        jobs: list[Job] = []
        for a, b in chunk:
            given = items[a].points
            assert given is not None
            unanswered = np.full(given.xy.shape, np.nan), np.zeros(len(given.xy), np.float32)
            answers.append(Answer(*unanswered, (opened[a].photo, opened[b].photo), given))
            jobs += _jobs(answers[-1], opened[a], opened[b], given)
        if jobs:
            _run(runner, jobs)
    return answers


def encode(runner: Runner, sources: Sequence[Sight], targets: Sequence[Sight]) -> None:
    if runner.module.two_encoders:
        runner.fill(sources, _as_source, images_at_once())
        runner.fill(targets, _as_target, images_at_once())
    else:
        runner.fill([*sources, *targets], _as_source, images_at_once())


def _jobs(answer: Answer, a: Opened, b: Opened, given: Points) -> Iterator[Job]:
    """Usually one. In a panorama, a point also goes from the window nearest to it, or to every window."""
    rows = visible(given)
    if not len(rows):
        return
    (whole_a, *windows_a), (whole_b, *windows_b), merits = a.sights, b.sights, np.zeros(len(given.xy))
    if not windows_a and not windows_b:
        yield Job(answer, merits, whole_a, whole_b, rows, whole_a.frame.to_model(given.xy[rows]))
        return

    # A window that holds only a part of the object can be sure of a wrong place, such as the other hand.
    steps = (np.arange(_WITNESSES, dtype=np.float32) + 0.5) * whole_a.frame.size / _WITNESSES
    witnesses = np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2)

    def job(source: Sight, target: Sight, own: np.ndarray, weight: float = 1.0) -> Job:
        points = np.concatenate([source.frame.to_model(given.xy[own]), witnesses])
        return Job(answer, merits, source, target, own, points, weight)

    yield job(whole_a, whole_b, rows, _SQUASHED)
    sources = windows_a or [whole_a]
    centres = np.array([np.reshape(source.frame.box, (2, 2)).mean(0) for source in sources])
    nearest = np.linalg.norm(given.xy[rows, None] - centres, axis=-1).argmin(1)
    for window in np.unique(nearest):
        for target in windows_b or [whole_b]:
            yield job(sources[window], target, rows[nearest == window])


def _run(runner: Runner, jobs: Sequence[Job]) -> None:
    encode(runner, [job.source for job in jobs], [job.target for job in jobs])
    as_target: Callable[..., Any] = _as_target if runner.module.two_encoders else _as_source
    by_length = collections.defaultdict(list)
    for job in jobs:
        by_length[padded_length(len(job.points), _GROWTH)].append(job)
    for length, alike in by_length.items():
        inputs = []
        for job in alike:
            points, mask = padded(job.points, length), np.arange(length) < len(job.points)
            inputs.append((job.source.encodings[_as_source], job.target.encodings[as_target], points, mask))
        for job, found in zip(alike, jax.device_get(runner.each(_transfer, inputs, transfers_at_once())), strict=True):
            _keep_the_better(job, found)


def _keep_the_better(job: Job, found: Transfer) -> None:
    count = len(job.rows)
    confidence, witnesses = found.confidence[:count].clip(0, 1), found.confidence[count : len(job.points)]
    merits = job.weight * confidence * (witnesses.mean() if len(witnesses) else 1)
    better = merits >= job.merits[job.rows]
    rows = job.rows[better]
    job.answer.points[rows] = job.target.frame.to_image(found.points[:count])[better]
    job.answer.confidence[rows], job.merits[rows] = confidence[better], merits[better]


def _as_source(module: Any, images: jax.Array) -> Any:
    return module.encode(images, as_target=False)


def _as_target(module: Any, images: jax.Array) -> Any:
    return module.encode(images, as_target=True)


def _transfer(module: Any, source: Any, target: Any, points: jax.Array, mask: jax.Array) -> Transfer:
    return module.transfer(source, target, points, mask)
