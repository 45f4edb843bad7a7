"""Users' own annotations, as people and spreadsheets write them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from gmtr_jax import InputError
from gmtr_jax.data.builder import Prepared
from gmtr_jax.data.custom import Custom
from gmtr_jax.data.framing import Preprocessing
from gmtr_jax.data.split import Split

ROWS = [(f"{i}.png", name, 1.5 + i, 2.25 + k) for i in range(10) for k, name in enumerate(["nose", "ear", "tail"])]
HEADER = "image,keypoint,x,y"
CLEAN = "\n".join([HEADER, *(",".join(map(str, row)) for row in ROWS)]) + "\n"


def coco():
    """The same as CLEAN."""
    return {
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


@pytest.fixture
def prepare(tmp_path):
    for i in range(15):
        Image.new("RGB", (40, 30), (i, 0, 0)).save(tmp_path / f"{i}.png")

    def prepare(content, hold_out_from=4, encoding="utf-8"):
        path = tmp_path / ("points.csv" if isinstance(content, str) else "coco.json")
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode(encoding))
        return Prepared(Custom(tmp_path, tmp_path / "cache", str(path), "", hold_out_from).prepare())

    return prepare


@pytest.fixture
def read(prepare):
    def read(content, **options):
        prepared = prepare(content, **options)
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
        CLEAN.replace("3.png,nose", "3.png,Nose ") + "3.png,paw,,\n3.png,eye,NA,NA\n3.png,toe,nan,3\n",
        CLEAN.replace("\n", ",2\n").replace("y,2", "y,Visibility") + "3.png,paw,0,0,0\n3.png,eye,-1,-1,FALSE",
    ],
    ids=["bom", "tabs", "decimal commas", "title and blanks", "case and a hidden point", "visibility"],
)
def test_a_messy_file_equals_the_clean_one(read, text):
    assert read(text) == read(CLEAN)


def test_coco_equals_the_csv(read):
    assert read(coco()) == read(CLEAN)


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
        ("1.png,paw,inf,3", "not finite"),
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


def test_other_units_are_refused_but_one_object_may_lie_in_the_corner(read):
    with pytest.raises(InputError, match=r"line 1: the column 'x \(mm\)' is in 'mm'"):
        read(CLEAN.replace("x,y", "x (mm),y (mm)"))
    corner = "10.png,nose,1.5,1.1\n10.png,ear,1.2,0.7"
    with pytest.raises(InputError, match="within a few pixels of the corner"):
        read(f"{HEADER}\n{corner}")
    assert sum(map(len, read(CLEAN + corner).values())) == 32


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_excels_encodings(read, encoding):
    assert read(f"{HEADER}\n0.png,œil,5,6", encoding=encoding) == {"train": [("0.png", "œil", 5, 6)]}


def test_coco_as_other_tools_write_it(read):
    content = coco()
    content["images"].append(content["images"][0])
    content["images"][1] |= {"id": "1", "width": "40", "split": None}
    for annotation, crowd in zip(content["annotations"], ["0", "false", False, None, 0.0], strict=False):
        annotation["iscrowd"] = crowd
    content["annotations"][2]["keypoints"][9:] = None, None, 2
    content["annotations"][3]["category_id"] = "7"
    content["annotations"].append(content["annotations"][0] | {"iscrowd": "1"})
    assert read(content) == read(CLEAN)


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("images", {"file_name": "11.png"}, "two images have the id 0, with the file_name '0.png' and '11.png'"),
        ("categories", {"name": "dog"}, "two categories have the id 7"),
        ("categories", {"keypoints": ["ear", "nose", "tail", "paw"]}, "two categories have the id 7"),
        ("annotations", {"image_id": 77}, "annotation 11: its image_id is 77, but none of the file's images"),
        ("annotations", {"category_id": 1}, "its category_id is 1, but none of the file's categories"),
        ("annotations", {"iscrowd": "maybe"}, "iscrowd is 'maybe'"),
        ("annotations", {"bbox": [1, 2, 3]}, r"not \[left, top, width, height\]"),
        ("annotations", {"bbox": [9, 9, -5, 0]}, "with some area"),
        ("annotations", {"keypoints": [1, 2, 2]}, "annotation 11: it needs x, y and visibility for each of 4"),
    ],
)
def test_doubtful_coco_is_refused(read, section, change, message):
    content = coco()
    content[section].append(content[section][0] | change)
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("ends", "expected"),
    [([10, 8, 30, 8], [10, 0, 30, 18]), ([20, 5, 20, 15], [15, 5, 25, 15]), ([9, 9, 9, 9], [])],
)
def test_a_box_without_area_becomes_a_square_or_none(prepare, ends, expected):
    left, top, right, bottom = ends
    box, content = ",".join(map(str, ends)), coco()
    table = f"{HEADER},xmin,ymin,xmax,ymax\n0.png,nose,{left},{top},{box}\n0.png,ear,{right},{bottom},{box}"
    change = {"keypoints": [left, top, 2, right, bottom, 2] + [0] * 6, "bbox": [left, top, right - left, bottom - top]}
    content["annotations"] = [content["annotations"][0] | change]
    for form in table, content:
        assert prepare(form).examples("train")[0]["box"].tolist() == expected


def test_only_a_class_with_enough_pictures_gives_some_up(prepare):
    def sizes(count, **options):
        prepared = prepare("\n".join([HEADER, *(f"{i}.png,nose,5,5" for i in range(count))]), **options)
        return {split: len(prepared.examples(split)) for split in prepared.splits}

    assert sizes(1, hold_out_from=15) == {"train": 1}
    assert sizes(14, hold_out_from=15) == {"train": 14}
    assert sizes(14, hold_out_from=4) == {"train": 11, "test": 3}
    assert sizes(15, hold_out_from=15) == {"train": 12, "test": 3}


def test_old_workdirs_still_know_their_data(prepare, tmp_path):
    """The digest is from version 0.3.0. The images are plain bytes, which no encoder's version can change."""
    for i in range(10):
        (tmp_path / f"{i}.png").write_bytes(b"P5 40 30 255\n" + bytes([i]) * 1200)
    assert prepare(CLEAN).digest == prepare(coco()).digest == "fb00f6efaedb6ad4"


def test_heic_and_deep_tiffs_reach_training(prepare, tmp_path):
    grey = np.add.outer(np.arange(48) * 3, np.arange(64))
    shutil.copy(Path(__file__).parent / "fixtures/photos/turned.heic", tmp_path / "a.heic")
    tifffile.imwrite(tmp_path / "b.tif", np.dstack([grey] * 3).astype(np.uint16))
    tifffile.imwrite(tmp_path / "c.tif", grey / 255)
    prepared = prepare(f"{HEADER}\na.heic,nose,60,5\nb.tif,nose,60,5\nc.tif,nose,60,5")
    expected = np.asarray(Image.fromarray(grey.astype(np.uint8)).resize((16, 16)), int)
    assert abs(Split(prepared, "train", Preprocessing(16)).images([0, 1, 2]) - expected[..., None]).max() <= 3
