"""Matching the points of pairs of photos."""

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gmtr_jax.api.pairs import Item, Pair, in_chunks, padded, padded_length, visible
from gmtr_jax.api.poses import EIGHTH, guess_poses, reframed
from gmtr_jax.api.results import Matches
from gmtr_jax.api.runner import Opened, Runner, Sight
from gmtr_jax.backbones.base import PointFeatures
from gmtr_jax.data.framing import Frame
from gmtr_jax.hardware import images_at_once, matchings_at_once
from gmtr_jax.io.points import Points
from gmtr_jax.matching.graph import Graph, build_graph
from gmtr_jax.matching.model import as_partial, decide
from gmtr_jax.matching.solver import Solution

_GROWTH = 2  # of the padded lengths
# What another look must add to the mean confidence. A turn may even lose a little: an upturned face matches
# confidently, with its sides exchanged.
_TURN_GAIN, _SECOND_TURN_GAIN, _MIRROR_GAIN, _WHOLE_GAIN = -0.03, 0.03, 0.045, 0.3
# A matching needs no other pose if it has this mean confidence, and this correlation of its two sides' points.
_SETTLED_MERIT, _SETTLED_LAYOUT = 0.97, 0.85
_LOST = 0.5  # below this mean confidence, the whole photos are tried
_HOPELESS = 0.05  # and below this, any gain from them will do
_FEATURES = "features"  # the key under which a sight keeps those of the points that it was last given


class Side(NamedTuple):
    """One image of a pair."""

    opened: Opened
    sight: Sight
    given: Points
    rows: np.ndarray  # those of the given points that are visible
    points: np.ndarray  # these, in the model's frame


def as_side(opened: Opened, given: Points, sight: Sight | None = None) -> Side:
    rows, sight = visible(given), sight or opened.sights[0]
    return Side(opened, sight, given, rows, sight.frame.to_model(given.xy[rows]))


class Solved(NamedTuple):
    solution: Solution
    mask: np.ndarray  # of both sides' padded points

    @property
    def merit(self) -> float:
        """The mean confidence of the smaller side's surest matches."""
        assert self.solution.confidence is not None
        rows, cols = self.mask.sum(1)
        surest = self.solution.confidence.max(1 if rows <= cols else 0)
        return float(surest.sum() / min(rows, cols))


def match_pairs(runner: Runner, items: Sequence[Item], pairs: Sequence[Pair], partial: bool = False) -> list[Matches]:
    return list(each_match(runner, items, pairs, partial))


def each_match(runner: Runner, items: Sequence[Item], pairs: Sequence[Pair], partial: bool) -> Iterator[Matches]:
    wholes: dict[int, Side] = {}
    for chunk, opened in in_chunks(runner, items, pairs):
        wholes = {image: side for image, side in wholes.items() if image in opened}
        sides = {image: as_side(opened[image], given) for image in opened if (given := items[image].points) is not None}
        solvable = [pair for pair in dict.fromkeys(chunk) if all(len(sides[image].rows) for image in pair)]
        solved = _solve(runner, {(a, b): (sides[a], sides[b]) for a, b in solvable})
        if runner.searches:
            solved = _in_better_poses(runner, sides, solved)
            solved |= _better_whole(runner, items, sides, wholes, solved)
        yield from (_matches(sides[a], sides[b], solved.get((a, b)), partial) for a, b in chunk)


def _solve(runner: Runner, problems: dict[Pair, tuple[Side, Side]]) -> dict[Pair, Solved]:
    distinct = {id(side): side for sides in problems.values() for side in sides}
    features = dict(zip(distinct, describe(runner, list(distinct.values())), strict=True))
    by_length = collections.defaultdict(list)
    solved: dict[Pair, Solved] = {}
    for pair, sides in problems.items():
        by_length[padded_length(max(len(side.rows) for side in sides), _GROWTH)].append(pair)
    for length, alike in by_length.items():
        inputs = [_inputs(problems[pair], [features[id(side)] for side in problems[pair]], length) for pair in alike]
        solutions = jax.device_get(runner.each(_match, inputs, matchings_at_once(length)))
        solved |= {pair: Solved(x, graphs.mask) for pair, x, (_, graphs) in zip(alike, solutions, inputs, strict=True)}
    return solved


def _in_better_poses(runner: Runner, sides: dict[int, Side], solved: dict[Pair, Solved]) -> dict[Pair, Solved]:
    """Matches again where the second image seems turned, and then where it may be mirrored."""
    unsettled = [(a, b) for (a, b), x in solved.items() if not _is_settled(x, sides[a], sides[b])]
    sights = [(sides[a].sight, sides[b].sight) for a, b in unsettled]
    guesses = dict(zip(unsettled, guess_poses(runner, _thumbnail, sights), strict=True))

    @functools.cache
    def posed(image: int, eighths: int, mirrored: bool) -> Side:
        side = sides[image]
        sight = _turned_an_eighth(runner, side) if eighths % 2 else side.sight
        return as_side(side.opened, side.given, sight.posed(eighths // 2, mirrored))

    def again(turns: dict[Pair, int], mirrored: bool) -> dict[Pair, Solved]:
        return _solve(runner, {(a, b): (sides[a], posed(b, turn, mirrored)) for (a, b), turn in turns.items()})

    chosen = dict.fromkeys(solved, 0)
    for rank, least_gain in enumerate([_TURN_GAIN, _SECOND_TURN_GAIN]):
        turns = {pair: guess.eighths[rank] for pair, guess in guesses.items() if len(guess.eighths) > rank}
        turns = {pair: turn for pair, turn in turns.items() if solved[pair].merit + least_gain < 1}
        better = _gains(solved, again(turns, False), least_gain)
        solved, chosen = solved | better, chosen | {pair: turns[pair] for pair in better}
    doubtful = [pair for pair, x in guesses.items() if x.maybe_mirrored and solved[pair].merit + _MIRROR_GAIN < 1]
    return solved | _gains(solved, again({pair: chosen[pair] for pair in doubtful}, True), _MIRROR_GAIN)


def _is_settled(solved: Solved, a: Side, b: Side) -> bool:
    """Whether the matching is sure, and neither turns nor mirrors the points."""
    x, y = (side.points - side.points.mean(0) for side in (a, b))
    moved = np.exp(solved.solution.log_probs[: len(x), : len(y)]) @ y
    correlation = (x * moved).sum() / (np.linalg.norm(x) * np.linalg.norm(moved) + 1e-6)
    return solved.merit > _SETTLED_MERIT and correlation > _SETTLED_LAYOUT


def _turned_an_eighth(runner: Runner, side: Side) -> Sight:
    """Framed by its points, as it would be if the photo had been taken so."""
    frame, diagonal = side.sight.frame, math.ceil(math.hypot(*side.sight.frame.sides))
    canvas = Frame.around(frame.centre, (diagonal, diagonal), diagonal, EIGHTH)
    part = runner.preprocessing.frame((diagonal, diagonal), (), canvas.to_model(side.given.xy[side.rows]))
    return reframed(side.sight, canvas.to_image(part.centre), part.sides, EIGHTH)


def _better_whole(
    runner: Runner, items: Sequence[Item], sides: dict[int, Side], wholes: dict[int, Side], solved: dict[Pair, Solved]
) -> dict[Pair, Solved]:
    """A frame around a few close points shows too little to be recognised. Then the whole photos may be.

    It keeps those that it opens in `wholes`, so that later pairs need not encode them again.
    """

    def whole(image: int) -> Side:
        (photo, _, content), given = sides[image].opened, sides[image].given
        if items[image].has_box:
            return sides[image]
        if image not in wholes:
            wholes[image] = as_side(runner.open(content, photo.name, (0, 0, *photo.size), None), given)
        return wholes[image]

    lost = [pair for pair, x in solved.items() if x.merit < _LOST and not all(items[i].has_box for i in pair)]
    anew = _solve(runner, {(a, b): (whole(a), whole(b)) for a, b in lost})
    hopeless = {pair: x for pair, x in anew.items() if solved[pair].merit < _HOPELESS}
    return _gains(solved, anew, _WHOLE_GAIN) | _gains(solved, hopeless, 0)


def _gains(solved: dict[Pair, Solved], anew: dict[Pair, Solved], least: float) -> dict[Pair, Solved]:
    return {pair: x for pair, x in anew.items() if x.merit - solved[pair].merit > least}


def look_at(runner: Runner, sights: Sequence[Sight]) -> None:
    """Computes what does not depend on the points."""
    runner.fill(sights, _look, images_at_once())


def describe(runner: Runner, sides: Sequence[Side]) -> list[PointFeatures]:
    """Each side's features. They are padded by its own count, not its pair's, and so serve any partner."""
    features: dict[int, PointFeatures] = {}
    lacking = collections.defaultdict(list)
    for number, side in enumerate(sides):
        last_points, known = side.sight.encodings.get(_FEATURES, (None, None))
        if last_points == side.points.tobytes():
            features[number] = known
        else:
            lacking[padded_length(len(side.rows), _GROWTH)].append(number)
    look_at(runner, [sides[number].sight for numbers in lacking.values() for number in numbers])
    for length, numbers in lacking.items():
        inputs = [(sides[n].sight.encodings[_look], padded(sides[n].points, length)) for n in numbers]
        for number, own in zip(numbers, jax.device_get(runner.each(_describe, inputs, images_at_once())), strict=True):
            features[number] = own
            sides[number].sight.encodings[_FEATURES] = sides[number].points.tobytes(), own
    return [features[number] for number in range(len(sides))]


def _inputs(pair: Sequence[Side], features: list[PointFeatures], length: int) -> tuple[PointFeatures, Graph]:
    points = np.stack([padded(side.points, length) for side in pair])
    mask = np.stack([np.arange(length) < len(side.rows) for side in pair])
    graphs = build_graph(points, mask, np.array([side.sight.frame.aspect for side in pair]))
    local = np.stack([padded(own.local, length) for own in features])
    return PointFeatures(local, np.stack([own.summary for own in features])), graphs


def _matches(a: Side, b: Side, solved: Solved | None, partial: bool) -> Matches:
    """In terms of the rows that the user gave, hidden ones included."""
    count = len(a.given.xy)
    indices, confidence = np.full(count, -1, np.int32), np.zeros(count, np.float32)
    probabilities, places = np.zeros((count, len(b.given.xy)), np.float32), np.full((count, 2), np.nan)
    if solved is not None:
        solution, mask = jax.tree.map(lambda x: x[None], solved)
        solution = as_partial(solution) if partial else solution
        partners, sureness = (x[0, : len(a.rows)] for x in decide(solution, mask))
        matched = partners >= 0
        indices[a.rows[matched]] = b.rows[partners[matched]]
        places[indices >= 0] = b.given.xy[indices[indices >= 0]]
        confidence[a.rows] = sureness.clip(0, 1)
        probabilities[np.ix_(a.rows, b.rows)] = np.exp(solution.log_probs[0, : len(a.rows), : len(b.rows)])
    photos = a.opened.photo, b.opened.photo
    return Matches(places, confidence, photos, a.given, indices, probabilities, b.given.names)


def _look(module: Any, images: jax.Array) -> Any:
    return module.look(images)


def _thumbnail(module: Any, images: jax.Array) -> jax.Array:
    cells: jax.Array = module.look(images).last.cells
    return cells


def _describe(module: Any, seen: Any, points: jax.Array) -> PointFeatures:
    return module.describe(seen, points)


def _match(module: Any, features: PointFeatures, graphs: Graph) -> Solution:
    return module.match(features, graphs).solution
