"""Draws jointed, textured toy creatures with named parts, on clutter."""

import colorsys
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

SIZE = 192
_OVERSAMPLING = 2
_HUES, _PATTERNS = 6, ("stripes", "dots", "ring")


class Part(NamedTuple):
    name: str
    parent: int  # position in the skeleton; the first part is the root
    angle: float  # degrees from the parent's direction
    length: float


def _skeleton(root: str, *limbs: tuple[float, str]) -> list[Part]:
    """A root with limbs, each an angle and the space-separated names of its parts, outwards."""
    parts = [Part(root, 0, 0, 0)]
    for angle, names in limbs:
        for depth, name in enumerate(names.split()):
            parts.append(Part(name, len(parts) - 1 if depth else 0, 0 if depth else angle, 0.9 if depth else 1.1))
    return parts


SKELETONS = {
    "bird": _skeleton(
        "body", (0, "head beak"), (90, "right_wing right_tip"), (180, "tail plume"), (270, "left_wing left_tip")
    ),
    "crab": _skeleton(
        "shell", (35, "right_arm right_claw"), (110, "right_leg"), (180, "rear"), (250, "left_leg"),
        (325, "left_arm left_claw"),
    ),
    "puppet": _skeleton(
        "chest", (0, "head"), (75, "right_elbow right_hand"), (148, "right_knee right_foot"),
        (212, "left_knee left_foot"), (285, "left_elbow left_hand"),
    ),
    "sprout": _skeleton("node", (0, "bud flower"), (120, "twig berry"), (240, "stem bulb")),
}  # fmt: skip


def draw_creature(
    category: str, rng: np.random.Generator, turn: int = 360
) -> tuple[Image.Image, np.ndarray, list[str]]:
    """A new instance, turned by up to `turn` degrees: its picture, and its parts' positions and names."""
    skeleton, side = SKELETONS[category], SIZE * _OVERSAMPLING
    headings, points = [rng.uniform(0, np.radians(turn))], [np.zeros(2)]
    for part in skeleton[1:]:
        bend = rng.uniform(-1, 1) * (50 if part.parent else 14)
        headings.append(headings[part.parent] + np.radians(part.angle + bend))
        points.append(points[part.parent] + part.length * rng.uniform(0.9, 1.15) * _direction(headings[-1]))
    scale = side * rng.uniform(0.65, 0.8) / np.ptp(points, axis=0).max()
    centres = (points - np.min(points, 0)) * scale
    centres += side * 0.1 + rng.uniform(0, side * 0.8 - centres.max(0))

    image = Image.fromarray(rng.integers(90, 200, (4, 4, 3), np.uint8)).resize((side, side), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    for _ in range(24):
        corners = rng.uniform(0, side, 2) + rng.normal(0, side / 16, (3, 2))
        draw.polygon(corners.ravel().tolist(), _colour(rng.random(), rng.uniform(0, 0.7), rng.uniform(0.3, 1)))
    bone = _colour(rng.random(), 0.4, rng.uniform(0.15, 0.4))
    for part, centre in zip(skeleton, centres, strict=True):
        draw.line([*centres[part.parent], *centre], bone, round(scale * 0.25))

    # A part's hue and pattern are the same in all instances, but neither alone tells it from the others.
    first_look = 5 * list(SKELETONS).index(category)
    for look, (centre, heading) in enumerate(zip(centres, headings, strict=True), start=first_look):
        hue = (look % _HUES + rng.uniform(-0.2, 0.2)) / _HUES
        colour = _colour(hue, rng.uniform(0.65, 1), rng.uniform(0.7, 1))
        pattern = _PATTERNS[(look + look // _HUES) % len(_PATTERNS)]
        _draw_part(draw, centre, scale * rng.uniform(0.34, 0.42), heading, colour, pattern)
    return image.reduce(_OVERSAMPLING), centres / _OVERSAMPLING, [part.name for part in skeleton]


def _draw_part(
    draw: ImageDraw.ImageDraw, centre: np.ndarray, radius: float, heading: float, colour: tuple[int, ...], pattern: str
) -> None:
    draw.circle(centre.tolist(), radius, colour, "black", 2)
    along, across = radius * _direction(heading), radius * _direction(heading + np.pi / 2)
    if pattern == "stripes":
        for middle in centre - 0.35 * along, centre + 0.35 * along:
            draw.line([*(middle - 0.85 * across), *(middle + 0.85 * across)], "black", round(radius * 0.28))
    elif pattern == "dots":
        for offset in along, -along, across, -across:
            draw.circle((centre + 0.52 * offset).tolist(), radius * 0.24, "white")
    else:
        draw.circle(centre.tolist(), radius * 0.55, None, "grey", round(radius * 0.2))


def _direction(angle: float) -> np.ndarray:
    return np.array([np.cos(angle), np.sin(angle)])


def _colour(hue: float, saturation: float, value: float) -> tuple[int, ...]:
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue % 1, saturation, value))
