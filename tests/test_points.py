"""Files of points, as people and spreadsheets save them."""

import pytest

from gmtr_jax import InputError
from gmtr_jax.io.points import as_points

XY, NAMES = [[10.5, 20], [30, 40.25], [5, 6]], ("nose", "007", "Öhr")


def read(tmp_path, text):
    path = tmp_path / ("points.JSON" if text.startswith(("[", "{")) else "points.csv")
    path.write_bytes(text.encode())
    return as_points(path, "points")


@pytest.mark.parametrize(
    "text",
    [
        "10.5,20\n30,40.25\n5,6",
        "\ufeffX,Y\r\n10.5,20\r\n30,40.25\r\n5,6\r\n",
        "y\tx\n20\t10.5\n40.25\t30\n6\t5",
        "10,5;20\n30;40,25\n5;6",
        '"10,5","20"\n"30","40,25"\n"5","6"',
        "  1.05e1   20\n\n  30   40.25\n  5   6\n",
        "Points of cat 7\n\n10.5,20\n30,40.25\n5,6",
        "sep=;\nx (px);y (px);score\n10.5;20;1\n;;\n30;40.25;1\n5;6;1",
        ",x,y\n0,10.5,20\n1,30,40.25\n2,5,6",
        ",,\n,10.5,20\n,30,40.25\n,5,6",
        "# x y score\n10.5 20 1\n30 40.25 1\n5 6 1",
        "# x,y\n10.5,20\n30,40.25\n5,6",
        "[[10.5, 20], [30, 40.25], [5, 6]]",
        '{"Points": [{"X": 10.5, "Y": 20}, {"X": 30, "Y": 40.25}, {"X": 5, "Y": 6}]}',
    ],
)
def test_without_names(tmp_path, text):
    found = read(tmp_path, text)
    assert (found.xy.tolist(), found.names) == (XY, ())


@pytest.mark.parametrize(
    "text",
    [
        "nose,10.5,20\n007,30,40.25\nÖhr,5,6",
        "10.5;20;nose\n30;40.25;007\n5;6;Öhr",
        "My cat,,\nLabel, X, Y\nnose, 10.5, 20\n007, 30, 40.25\nÖhr, 5, 6",
        "name,x,y\nnose,10.5,20\n007,30,40.25\nÖhr,5,6\nTotal,45.5,66.25\nMean:,15.2,22.1",
        "Körperteil;x;y\nnose;10,5;20\n007;30;40,25\nÖhr;5;6",
        '{"nose": [10.5, 20], "007": [30, 40.25], "Öhr": {"x": 5, "y": 6}}',
        '[{"name": "nose", "x": 10.5, "y": 20}, {"name": "007", "x": 30, "y": 40.25}, {"name": "Öhr", "x": 5, "y": 6}]',
    ],
)
def test_with_names(tmp_path, text):
    found = read(tmp_path, text)
    assert (found.xy.tolist(), found.names) == (XY, NAMES)


def test_a_point_may_be_called_total(tmp_path):
    assert read(tmp_path, "a,1,2\nb,3,4\ntotal,9,9").names == ("a", "b", "total")


@pytest.mark.parametrize("text", ["", "\n\n", "name,x,y\n", "[]", "{}"])
def test_no_points(tmp_path, text):
    assert read(tmp_path, text).xy.shape == (0, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("10,20,1\n30,40,1", "cannot tell which columns"),
        ("10,5,20,5\n30,5,40,5", "cannot tell which columns"),
        ("down,across\n1,2", "line 1: this header does not say"),
        ("abc,2\n3,4", "line 1: x is 'abc'"),
        ("1,2\n3", "line 2: y is missing"),
        ("x,y\n1,2\nNaN,3", "line 3: x is NaN, which is not finite"),
        ("x;y\n1,234;5", "thousands separator or a decimal mark"),
        ("a;1.171;200", "thousands separator or a decimal mark"),
        ("Point name x y score\nnose 1 2 3", "has 4 words, but the header has 5"),
        ('x,y,name\n1,2,"nose\n3,4,eye', "line 2: a quotation mark is not closed"),
        ("nose,,\neye,1,2", "line 1: this is a title or a point"),
        ('{"x": [10, 30], "y": [200, 400]}', "columns or names"),
        ("just some words", "found no points"),
        ('{"a": [1, 2], "a": [3, 4]}', "twice"),
        ("[[1, 2], [3]]", "point 2 is not two numbers"),
        ("[[1, 2]", "not usable JSON"),
    ],
)
def test_doubtful_files_are_refused_by_name(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"points\.\w+.*{message}"):
        read(tmp_path, text)
