"""Encoded images, calls for many pairs, hidden points, and how a photo without a box is framed."""

import collections

import jax
import numpy as np
import pytest
from jax._src import compilation_cache
from PIL import Image

import gmtr_jax
from gmtr_jax import InputError
from gmtr_jax.api import matching
from gmtr_jax.api import pairs as pairs_module
from gmtr_jax.api.calls import Model
from gmtr_jax.data.creatures import draw_creature
from gmtr_jax.data.framing import Preprocessing, aspect_limit, typical_margins
from tests.reference import assert_close

CREATURES = [draw_creature("puppet", np.random.default_rng(seed))[:2] for seed in range(5)]
IMAGES, POINTS = ([creature[i] for creature in CREATURES] for i in (0, 1))
PAIRS = [(a, b) for a in range(5) for b in range(5) if a != b][:11]
MARGINS = ("model.box_margins", (0.1, 0.2, 0.3, 0.05))


def call(model, a, points_a, b, points_b, **boxes):
    if model.family.PROBLEM == "matching":
        return gmtr_jax.match(a, points_a, b, points_b, model, **boxes)
    return gmtr_jax.transfer(a, points_a, b, model, **boxes)


def assert_same(found, expected):
    np.testing.assert_allclose(found.points, expected.points, atol=1e-3)
    assert_close(found.confidence, expected.confidence)


@pytest.fixture
def rows(monkeypatch):
    """How many rows each of a model's programs has been given."""
    counts, each = collections.Counter(), Model.each

    def counted(model, function, rows, size):
        counts[function.__name__] += len(rows)
        return each(model, function, rows, size)

    monkeypatch.setattr(Model, "each", counted)
    return counts


@pytest.mark.parametrize("name", ["quickstart", "default_match", "default_transfer"])
def test_many_pairs_are_the_single_calls_with_each_image_encoded_once(untrained, name, rows, monkeypatch):
    model, points = untrained(name), [own[i:] for i, own in enumerate(POINTS)]
    expected = [call(model, IMAGES[a], points[a], IMAGES[b], points[b]) for a, b in PAIRS]
    assert rows["_look"] + rows["as_source"] <= 5  # the model remembers them
    rows.clear()
    monkeypatch.setattr(pairs_module, "_PAIRS_AT_ONCE", 9)
    monkeypatch.setattr(model, "_encodings", lambda pixels: {})
    many = gmtr_jax.transfer_pairs if name == "default_transfer" else gmtr_jax.match_pairs
    for found, single in zip(many(IMAGES, points, PAIRS, model), expected, strict=True):
        assert_same(found, single)
    assert rows["_look"] + rows["as_source"] == 5 and rows["_describe"] in (0, 5)
    assert many(IMAGES, points, [], model) == []


def test_pairs_that_fall_back_on_the_whole_photos_encode_each_once_more(untrained, rows, monkeypatch):
    model = untrained("default_match")
    monkeypatch.setattr(Model, "searches", True)
    monkeypatch.setattr(matching, "_in_better_poses", lambda runner, sides, solved: solved)
    monkeypatch.setattr(matching, "_LOST", 2.0)
    monkeypatch.setattr(pairs_module, "_PAIRS_AT_ONCE", 3)
    monkeypatch.setattr(model, "_encodings", lambda pixels: {})
    monkeypatch.setattr(matching, "_WHOLE_GAIN", -2.0)  # so that every answer is from the whole photos
    points = [own[:4] for own in POINTS]
    found = gmtr_jax.match_pairs(IMAGES, points, PAIRS, model)
    assert rows["_look"] == 2 * len(IMAGES)
    for (a, b), own in zip(PAIRS, found, strict=True):
        boxes = {"box_a": (0, 0, *IMAGES[a].size), "box_b": (0, 0, *IMAGES[b].size)}
        assert_same(own, gmtr_jax.match(IMAGES[a], points[a], IMAGES[b], points[b], model, **boxes))


@pytest.mark.parametrize("name", ["quickstart", "chm_quickstart"])
def test_no_image_size_and_no_few_points_recompile(untrained, name):
    model, compiled = untrained(name), []
    for i in range(4):
        call(model, IMAGES[0], POINTS[0][i:], IMAGES[0].resize((200 + 37 * i, 300 - 11 * i)), POINTS[0][i:])
        compiled.append(model._compiled._cache_size())
    assert len({*compiled}) == 1


@pytest.mark.parametrize("name", ["quickstart", "default_match", "chm_quickstart"])
def test_an_encoded_image_stands_for_its_image(untrained, name, rows, tmp_path, monkeypatch):
    model, box = untrained(name), (2, 3, 190, 189)
    IMAGES[0].save(tmp_path / "a.png")
    expected = call(model, IMAGES[0], POINTS[0], IMAGES[1], POINTS[1], box_a=box)
    monkeypatch.setattr(model, "_encodings", lambda pixels: {})
    a, b = model.encode(tmp_path / "a.png", POINTS[0], box=box), model.encode(np.asarray(IMAGES[1]), POINTS[1])
    (tmp_path / "a.png").unlink()
    rows.clear()
    assert_same(call(model, a, POINTS[0], b, POINTS[1]), expected)
    assert {name for name, count in rows.items() if count} <= {"_match", "_transfer"}
    without_model = (
        gmtr_jax.transfer(a, POINTS[0], b) if name == "chm_quickstart" else gmtr_jax.match(a, POINTS[0], b, POINTS[1])
    )
    assert_same(without_model, expected)

    # Other points, another box and another model each get what the image itself would give them.
    for own, points, boxes in (model, POINTS[0][2:], {}), (model, POINTS[0], {"box_a": (0, 0, 192, 180)}):
        plain = call(own, IMAGES[0], points, IMAGES[1], POINTS[1], **{"box_a": box} | boxes)
        assert_same(call(own, a, points, b, POINTS[1], **boxes), plain)
    other = untrained("default_transfer")
    assert_same(call(other, a, POINTS[0], b, None), call(other, IMAGES[0], POINTS[0], IMAGES[1], None, box_a=box))


def test_a_models_first_use_may_be_inside_jit(untrained):
    known = untrained("default_transfer")
    model = Model(known.family, jax.device_get(known.variables))
    jax.jit(lambda: model.variables)()
    assert not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(model.variables))


def test_the_soft_matrix_is_what_was_rounded(untrained):
    found = gmtr_jax.match(IMAGES[0], POINTS[0][:5], IMAGES[1], POINTS[1], untrained("quickstart"))
    assert found.probabilities.shape == (5, len(POINTS[1]))
    np.testing.assert_array_equal(gmtr_jax.ops.hungarian(found.probabilities), found.indices)
    assert_close(found.probabilities[range(5), found.indices], found.confidence)


@pytest.mark.parametrize("name", ["quickstart", "default_transfer"])
def test_a_hidden_point_keeps_its_row_and_changes_no_other(untrained, name):
    model, (a, b) = untrained(name), (np.insert(POINTS[i], [0, 3], np.nan, axis=0) for i in (0, 1))
    found, expected = call(model, IMAGES[0], a, IMAGES[1], b), call(model, IMAGES[0], POINTS[0], IMAGES[1], POINTS[1])
    hidden = np.isnan(a[:, 0])
    assert np.isnan(found.points[hidden]).all() and not found.confidence[hidden].any()
    np.testing.assert_array_equal(found.points[~hidden], expected.points)
    assert found.rows()[0]["x"] is None and np.isnan(call(model, IMAGES[0], a[:1], IMAGES[1], b).points).all()
    if name == "quickstart":
        assert (found.indices[hidden] == -1).all() and not found.probabilities[:, np.isnan(b[:, 0])].any()
        np.testing.assert_array_equal(b[found.indices[~hidden]], expected.points)


@pytest.mark.parametrize(
    ("points", "pairs", "message"),
    [
        (POINTS[:2], [(0, 1)], "one entry for each of the 5 images"),
        (POINTS, [(0, 5)], "image numbers from 0 to 4"),
        (POINTS, [(-1, 0)], "image numbers from 0 to 4"),
        (POINTS, [0, 1], r"list of \(i, j\)"),
        ([None, *POINTS[1:]], [(1, 0)], r"points\[0\] is None"),
    ],
)
def test_bad_pairs_are_named(points, pairs, message):
    with pytest.raises(InputError, match=message):
        gmtr_jax.match_pairs(IMAGES, points, pairs)


def test_a_model_trained_on_boxes_frames_a_photo_alike(untrained):
    model, canvas, shift = untrained("quickstart", MARGINS), Image.new("RGB", (900, 700)), np.array([400, 250])
    canvas.paste(IMAGES[0], tuple(shift))
    points = POINTS[0] + shift
    extent = np.ptp(points, axis=0).max()
    box = [*points.min(0) - extent * np.array([0.1, 0.2]), *points.max(0) + extent * np.array([0.3, 0.05])]
    assert typical_margins([{"points": points, "box": np.array(box)}, {"points": points, "box": ()}]) == MARGINS[1]
    expected = call(model, canvas, points, canvas, points, box_a=box, box_b=box)
    for image in canvas, model.encode(canvas):
        assert_close(call(model, image, points, image, points).probabilities, expected.probabilities)


def test_frames_stay_inside_the_photo_and_around_the_points():
    rng = np.random.default_rng(0)
    for margins in (), (0, 0, 0, 0), (0.3, 0.1, 0.2, 2):
        for _ in range(200):
            size = rng.integers(20, 2000, 2)
            points = rng.uniform(0, size, (rng.integers(1, 6), 2))
            points[:, 1] = points[0, 1] if rng.random() < 0.3 else points[:, 1]  # in a row
            low, high = np.reshape(Preprocessing(16, box_margins=margins).frame(size, (), points).box, (2, 2))
            assert (low >= 0).all() and (high <= size).all() and (high > low).all()
            assert (low <= points.min(0) + 1e-9).all() and (points.max(0) - 1e-9 <= high).all()


def test_photos_as_oblong_as_the_training_ones_are_seen_whole():
    limit = aspect_limit([{"size": np.array([500, 100])}, {"size": np.array([100, 100])}])
    whole = Preprocessing(16, crop_to_box=False, max_aspect=limit)
    assert not whole.windows((550, 100)) and len(whole.windows((100, 900))) > 1


@pytest.mark.optimised
@pytest.mark.slow
def test_a_panorama_is_searched_in_windows(downloaded):
    downloaded("facebook/dinov2-small")
    panorama, shift = Image.new("RGB", (1200, 200), "grey"), np.array([830, 4])
    panorama.paste(IMAGES[0], tuple(shift))
    there, back = (
        gmtr_jax.transfer(IMAGES[0], POINTS[0], panorama),
        gmtr_jax.transfer(panorama, POINTS[0] + shift, IMAGES[0]),
    )
    assert np.linalg.norm(there.points - shift - POINTS[0], axis=1).max() < 8
    assert np.linalg.norm(back.points - POINTS[0], axis=1).max() < 8
    found = gmtr_jax.match(panorama, POINTS[0] + shift, IMAGES[0], POINTS[0])
    assert found.indices.tolist() == [*range(len(POINTS[0]))]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["quickstart", "default_match", "default_transfer", "chm_quickstart"])
def test_a_later_command_answers_alike_from_the_stored_program(untrained, name, tmp_path, monkeypatch):
    def as_a_command():
        model = Model(*untrained(name).complete())
        model.keep_traced_programs(tmp_path)
        return call(model, IMAGES[0], POINTS[0], IMAGES[1], POINTS[1])

    def noting_key(*arguments, **options):
        keys.append(get_cache_key(*arguments, **options))
        return keys[-1]

    expected = call(untrained(name), IMAGES[0], POINTS[0], IMAGES[1], POINTS[1])
    keys, get_cache_key = [], compilation_cache.get_cache_key
    monkeypatch.setattr(compilation_cache, "get_cache_key", noting_key)
    assert_same(as_a_command(), expected)
    compiled_at_first = len(keys)
    monkeypatch.delattr(jax.export, "export")
    assert_same(as_a_command(), expected)
    assert set() < set(keys[compiled_at_first:]) <= set(keys[:compiled_at_first])
