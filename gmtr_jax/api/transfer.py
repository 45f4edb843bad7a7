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
_SQUASHED = 0.5  # of its confidence is left to an answer from a whole panorama, whose cells are far apart


class Job(NamedTuple):
    """Some of a pair's points, from one view of its source to one of its target."""

    answer: Answer  # which it improves
    source: Sight
    target: Sight
    rows: np.ndarray
    points: np.ndarray  # those rows of the given points
    weight: float  # of its confidence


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
    (whole_a, *windows_a), (whole_b, *windows_b), points = a.sights, b.sights, given.xy[rows]
    if not windows_a and not windows_b:
        yield Job(answer, whole_a, whole_b, rows, points, 1.0)
        return
    yield Job(answer, whole_a, whole_b, rows, points, _SQUASHED)
    sources = windows_a or [whole_a]
    centres = np.array([np.reshape(source.frame.box, (2, 2)).mean(0) for source in sources])
    nearest = np.linalg.norm(points[:, None] - centres, axis=-1).argmin(1)
    for window in np.unique(nearest):
        for target in windows_b or [whole_b]:
            yield Job(answer, sources[window], target, rows[nearest == window], points[nearest == window], 1.0)


def _run(runner: Runner, jobs: Sequence[Job]) -> None:
    """Each point keeps the most confident of its jobs' answers."""
    encode(runner, [job.source for job in jobs], [job.target for job in jobs])
    as_target: Callable[..., Any] = _as_target if runner.module.two_encoders else _as_source
    by_length = collections.defaultdict(list)
    for job in jobs:
        by_length[padded_length(len(job.rows), _GROWTH)].append(job)
    for length, alike in by_length.items():
        inputs = []
        for job in alike:
            points, mask = padded(job.source.frame.to_model(job.points), length), np.arange(length) < len(job.rows)
            inputs.append((job.source.encodings[_as_source], job.target.encodings[as_target], points, mask))
        for job, found in zip(alike, jax.device_get(runner.each(_transfer, inputs, transfers_at_once())), strict=True):
            places = job.target.frame.to_image(found.points[: len(job.rows)])
            confidence = job.weight * found.confidence[: len(job.rows)].clip(0, 1)
            better = confidence >= job.answer.confidence[job.rows]
            job.answer.points[job.rows[better]] = places[better]
            job.answer.confidence[job.rows[better]] = confidence[better]


def _as_source(module: Any, images: jax.Array) -> Any:
    return module.encode(images, as_target=False)


def _as_target(module: Any, images: jax.Array) -> Any:
    return module.encode(images, as_target=True)


def _transfer(module: Any, source: Any, target: Any, points: jax.Array, mask: jax.Array) -> Transfer:
    return module.transfer(source, target, points, mask)
