"""Users' own annotations, as people and spreadsheets write them."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from gmtr_jax import InputError, config
from gmtr_jax.data import catalogue

ROWS = [(f"{i}.png", name, 1.5 + i, 2.25 + k) for i in range(10) for k, name in enumerate(["nose", "ear", "tail"])]
HEADER = "image,keypoint,x,y"
CLEAN = "\n".join([HEADER, *(",".join(map(str, row)) for row in ROWS)]) + "\n"


@pytest.fixture
def read(tmp_path):
    for i in range(10):
        Image.new("RGB", (40, 30), (i, 0, 0)).save(tmp_path / f"{i}.png")

    def read(text, name="points.csv"):
        (tmp_path / name).write_bytes(text.encode())
        data = config.matching("custom").data
        data.annotations = str(tmp_path / name)
        prepared = catalogue.prepare(data, "custom")
        return {
            split: sorted(
                (x["name"].decode(), label.decode(), *point)
                for x in prepared.examples(split)
                for label, point in zip(x["labels"], x["points"].tolist(), strict=True)
            )
            for split in prepared.splits
        }

    return read


def test_every_row_arrives_and_a_fifth_of_the_images_are_held_out(read):
    found = read(CLEAN)
    assert sorted(found["train"] + found["test"]) == sorted(ROWS) and len(found["test"]) == 6


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".5", ",5").replace(".25", ",25"),
        "My cats, 2027\n\n" + CLEAN.replace(HEADER, "File Name, Keypoint, X (px), Y (px)").replace("\n", ",,\n,,,\n"),
        CLEAN.replace("3.png,nose", "3.png,Nose ") + "3.png,paw,,\n",
        CLEAN.replace("\n", ",2\n").replace("y,2", "y,Visibility") + "3.png,paw,0,0,0\n3.png,eye,-1,-1,FALSE",
    ],
    ids=["bom", "tabs", "decimal commas", "title and blanks", "case and a hidden point", "visibility"],
)
def test_a_messy_file_equals_the_clean_one(read, text):
    assert read(text) == read(CLEAN)


def test_coco_equals_the_csv(read):
    content = {
        "images": [{"id": i, "file_name": f"{i}.png", "width": 40, "height": 30} for i in range(10)],
        "categories": [{"id": 7, "name": "object", "keypoints": ["nose", "ear", "tail", "paw"]}],
        "annotations": [
            {
                "image_id": i,
                "category_id": 7,
                "keypoints": [v for row in ROWS[3 * i : 3 * i + 3] for v in (*row[2:], 2)] + [0] * 3,
            }
            for i in range(10)
        ],
    }
    assert read(json.dumps(content), "coco.json") == read(CLEAN)
    content["annotations"][4]["keypoints"].pop()
    with pytest.raises(InputError, match="annotation 5"):
        read(json.dumps(content), "coco.json")


def test_changed_annotations_are_noticed(read):
    read(CLEAN)
    found = read(CLEAN.replace("1.5,2.25", "7.5,2.25"))
    assert ("0.png", "nose", 7.5, 2.25) in found["train"] + found["test"]


def test_copies_of_a_picture_stay_on_one_side(read, tmp_path):
    for i in range(5):
        shutil.copy(tmp_path / f"{i}.png", tmp_path / f"{i + 5}.png")
    held_out = {int(row[0][0]) for row in read(CLEAN)["test"]}
    assert held_out and held_out == {(i + 5) % 10 for i in held_out}
    with pytest.raises(InputError, match=r"line 3: 5\.png, or a copy of it, is in the train split too"):
        read(f"{HEADER},split\n0.png,nose,1,1,Train\n5.png,nose,1,1,test\n")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1.png,paw,abc,3", "x is 'abc', not a number"),
        ("1.png,paw,nan,3", "not finite"),
        ("1.png,paw,3", "y is missing"),
        ("1.png,nose,1,1", "'nose' twice"),
        ("1.png,paw,400,3", "far outside the 40 x 30 image"),
        ("gone.png,paw,1,3", "there is no"),
        ("1.png,paw,1,5,3,5", "more cells than the header"),
    ],
)
def test_errors_name_the_row(read, row, message):
    with pytest.raises(InputError, match=f"line 32: .*{message}"):
        read(CLEAN + row)


def test_boxes_tell_the_objects_of_one_image_apart(read):
    rows = [f"0.png,nose,{x},5,cat,{x - 2},0,{x + 2},9,test" for x in (5, 20)]
    found = read("\n".join([f"{HEADER},class,xmin,ymin,xmax,ymax,split", *rows]))
    np.testing.assert_array_equal([row[2:] for row in found["test"]], [[5, 5], [20, 5]])
    with pytest.raises(InputError, match=r"line 3: some rows of 0\.png have a box and others none"):
        read(f"{HEADER},xmin,ymin,xmax,ymax\n0.png,nose,5,5,0,0,9,9\n0.png,ear,6,6")


def test_fractions_of_the_image_are_refused(read):
    with pytest.raises(InputError, match="line 2: the points look like fractions"):
        read(f"{HEADER}\n0.png,nose,0.31,0.5\n0.png,ear,0.2,0.7")
