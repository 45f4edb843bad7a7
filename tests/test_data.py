"""The readers of the published data sets: on mock-ups of their layouts and, where present, on the real files."""

import gzip
import io
import json
import pickle
import resource
import shutil
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from PIL import Image

from benchmarks import mock_spair
from gmtr_jax import InputError, config
from gmtr_jax.data import catalogue, source, voc, willow
from gmtr_jax.data.creatures import draw_creature
from gmtr_jax.data.framing import Preprocessing
from gmtr_jax.data.pairs import Pairs
from gmtr_jax.data.record import DIFFICULTIES
from gmtr_jax.data.split import Split


def prepare(name, root, **settings):
    data = config.matching(name).data
    data.update(root=str(root), **settings)
    return catalogue.prepare(data, name)


def pairs(prepared, split, min_points=1, size=100):
    return Pairs(Split(prepared, split, Preprocessing(size)), min_points)


def photo(path, size=(60, 40), dot=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.new("L", size)
    if dot:
        image.paste(255, (dot[0] - 1, dot[1] - 1, dot[0] + 1, dot[1] + 1))
    image.save(path)


def aligned(split, pair):
    """The shared points of a pair, in pixels of each photo."""
    shared = split.shared_points(np.array([pair]), split.max_points)
    a, b = shared.points[0, 0][shared.mask[0, 0]], shared.points[0, 1][shared.partners[0][shared.mask[0, 0]]]
    both = np.c_[split.frames[pair[0]].to_image(a), split.frames[pair[1]].to_image(b)]
    return sorted(both.round(2).tolist())


@pytest.fixture
def mock_willow(tmp_path, monkeypatch):
    monkeypatch.setattr(willow, "PHOTOS", dict.fromkeys(willow.CATEGORIES, 23))
    for category in willow.CATEGORIES:
        for i in range(23):
            path = tmp_path / "root/WILLOW-ObjectClass" / category / f"{i:02}.png"
            photo(path)
            scipy.io.savemat(path.with_suffix(".mat"), {"pts_coord": np.arange(20.0).reshape(2, 10) + i})
    return tmp_path / "root"


@pytest.mark.parametrize("form", ["folder", "itself", "zip", "gztar"])
def test_a_folder_or_its_archive_is_read_and_never_written_to(form, mock_willow):
    root, folder = mock_willow, mock_willow / "WILLOW-ObjectClass"
    if form in ("zip", "gztar"):
        shutil.make_archive(root / "WILLOW-ObjectClass_dataset", form, root, folder.name)
        shutil.rmtree(folder)
    before = {path: path.stat().st_mtime_ns for path in [root, *root.rglob("*")]}
    test = pairs(prepare("willow", folder if form == "itself" else root), "test")
    assert len(test.all().pairs) == 5 * 3
    assert aligned(test.split, test.all().pairs[0]) == [[20 + i, 30 + i, 21 + i, 31 + i] for i in range(10)]
    assert before == {path: path.stat().st_mtime_ns for path in [root, *root.rglob("*")]}


def test_changed_files_are_noticed_and_damaged_ones_named(mock_willow):
    first, path = prepare("willow", mock_willow), mock_willow / "WILLOW-ObjectClass/Duck/03.mat"
    scipy.io.savemat(path, {"pts_coord": np.ones((2, 10))})
    assert prepare("willow", mock_willow).digest != first.digest
    path.write_text("rubbish")
    with pytest.raises(InputError, match=r"Cannot read .*Duck/03\.mat"):
        prepare("willow", mock_willow)


def test_a_half_unpacked_willow_is_refused(mock_willow):
    (mock_willow / "WILLOW-ObjectClass/Duck/03.png").unlink()
    with pytest.raises(InputError, match=r"Duck holds 22 usable photos \(03\.png is missing\)"):
        prepare("willow", mock_willow)


def test_a_truncated_photo_stops_the_preparation(mock_willow):
    path = mock_willow / "WILLOW-ObjectClass/Car/03.png"
    Image.effect_noise((60, 40), 50).save(path, "JPEG")
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match=r"Car/03.*truncated"):
        prepare("willow", mock_willow)


@pytest.mark.parametrize("form", ["tar.gz", "zip"])
def test_an_archive_that_fails_its_checksum_is_refused(form, mock_willow):
    folder, path = mock_willow / "WILLOW-ObjectClass", mock_willow / f"WILLOW-ObjectClass.{form}"
    if form == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            for file in folder.glob("*/*"):
                archive.write(file, file.relative_to(mock_willow))
    else:
        shutil.make_archive(mock_willow / "plain", "tar", mock_willow, folder.name)
        path.write_bytes(gzip.compress((mock_willow / "plain.tar").read_bytes(), compresslevel=0))
    shutil.rmtree(folder)
    path.write_bytes(path.read_bytes().replace(b"Created on", b"created on", 1))  # only a checksum can tell
    with pytest.raises(InputError, match=r"Cannot unpack .*WILLOW-ObjectClass.*CRC"):
        prepare("willow", mock_willow)


@pytest.mark.parametrize(("packed", "room"), [(True, 100), (False, 100), (False, 5000)])
def test_a_disk_that_fills_is_named_and_leaves_nothing_half_made(packed, room, mock_willow, tmp_path):
    if packed:
        shutil.make_archive(mock_willow / "WILLOW-ObjectClass", "gztar", mock_willow, "WILLOW-ObjectClass")
        shutil.rmtree(mock_willow / "WILLOW-ObjectClass")
    cache, limits = tmp_path / "cache", resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))  # a write beyond it fails as on a full disk
    try:
        with pytest.raises(OSError, match=r"Cannot prepare willow in .*too large. Free some space"):
            prepare("willow", mock_willow, cache=str(cache))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name for path in cache.rglob("*") if path.is_file()} <= {"lock"}
    assert len(pairs(prepare("willow", mock_willow, cache=str(cache)), "test").split) == 15


def test_hosts_without_the_originals_use_the_shared_copy(mock_willow, tmp_path):
    first = prepare("willow", mock_willow, shared=str(tmp_path / "shared"))
    second = prepare("willow", tmp_path / "none", shared=str(tmp_path / "shared"), cache=str(tmp_path / "cache"))
    assert second.digest == first.digest
    np.testing.assert_array_equal(pairs(second, "test").split.points, pairs(first, "test").split.points)


@pytest.mark.parametrize("name", ["willow", "spair", "voc", "pf_willow", "pf_pascal"])
def test_missing_data_gets_the_layout_and_the_source(name, tmp_path):
    for root in tmp_path, tmp_path / "absent":
        with pytest.raises(InputError, match=r"(?s)Expected, unpacked.*Obtain it from .*https://.*GMTR_DATA_DIR"):
            prepare(name, root)


@pytest.mark.slow
def test_preparing_needs_no_tensorflow_and_no_network(tmp_path):
    code = f"""
import sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and sys.exit(event))
from gmtr_jax import config
from gmtr_jax.data import catalogue
from tensorflow_datasets.core.utils import gcs_utils
data = config.matching("generated").data
data.update(images=128, cache={str(tmp_path)!r})
assert len(catalogue.prepare(data, "generated").examples("test")) == 8
assert gcs_utils._is_gcs_disabled and "tensorflow" not in sys.modules
"""
    hosts = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(2)]  # at once, as a pod's hosts would
    assert [host.wait() for host in hosts] == [0, 0]


def test_pair_selection_against_brute_force():
    candidates = pairs(prepare("generated", ".", images=128), "train", min_points=7)
    split = candidates.split
    labels = [{*row} - {-1} for row in split.labels.tolist()]
    every = [(a, b) for b in range(len(split)) for a in range(b) if split.category[a] == split.category[b]]
    usable = {(a, b) for a, b in every if len(labels[a] & labels[b]) >= 7}
    chosen, left_out = candidates.all()
    assert sorted(map(tuple, chosen.tolist())) == sorted(usable) and left_out == len(every) - len(usable) > 0
    sampled = candidates.sample(np.random.default_rng(0), 9).pairs
    assert len({*map(tuple, sampled.tolist())} & usable) == len(sampled) == 4 * 9
    drawn = candidates.draw(np.random.default_rng(0), 400, balanced=True)
    assert {*map(tuple, drawn.tolist())} <= usable and np.bincount(split.category[drawn[:, 0]]).min() > 70


@pytest.mark.slow
def test_memory_grows_no_faster_than_the_data_and_the_image_cache_is_bounded(tmp_path, monkeypatch):
    """`benchmarks.scale` takes whole runs on to ten times SPair-71k's size."""
    creature = draw_creature("bird", np.random.default_rng(0))
    monkeypatch.setattr(mock_spair, "draw_creature", lambda *_: creature)
    monkeypatch.setattr("gmtr_jax.data.split.CACHE_BYTES", 20 * 3 * 100**2)
    peaks = []
    for factor in 0.1, 1:
        sizes = {"trn": (round(1000 * factor), round(53_340 * factor)), "val": (8, 8), "test": (8, 8)}
        mock_spair.write(tmp_path / str(factor), sizes)
        prepared = prepare("spair", tmp_path / str(factor))
        tracemalloc.start()
        train = pairs(prepared, "train")
        selection = train.all()
        assert len(selection.pairs) + selection.left_out == 53_340 * factor
        del selection
        for index in range(len(train.split)):
            train.split.images([index])
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        peaks.append(peak)
    assert peaks[1] <= 10 * peaks[0] and kept < len(train.split) * 3 * 100**2 / 4


def test_voc_crops_to_the_visible_bounds_and_filters(tmp_path):
    top = tmp_path / "PascalVOC"
    devkit, entries = top / "TrainVal/VOCdevkit/VOC2011", [f"cat/2008_00000{i}_2.xml" for i in range(3)]
    for folder in devkit / "Annotations", top / "annotations/cat":
        folder.mkdir(parents=True)
    for i, entry in enumerate(entries):
        photo(devkit / f"JPEGImages/2008_00000{i}.jpg", dot=(20, 30))
        objects = f"<object><difficult>1</difficult></object><object><truncated>{i // 2}</truncated></object>"
        (devkit / f"Annotations/2008_00000{i}.xml").write_text(f"<annotation>{objects}</annotation>")
        points = f'<keypoint name="Nose" x="20" y="30" visible="0"/><keypoint name="Ear{i}" x="1" y="2"/>'
        bounds = '<visible_bounds xmin="10" ymin="20" width="40.0" height="25"/>'
        (top / "annotations" / entry).write_text(f"<annotation>{bounds}<keypoints>{points}</keypoints></annotation>")
    lists = np.empty(2, object)
    lists[:] = entries, []
    np.savez(top / "voc2011_pairs.npz", train=lists, test=lists)

    test = pairs(prepare("voc", tmp_path), "test")
    assert test.all().pairs.tolist() == [[0, 1]]
    assert test.split.shared_points(np.array([[0, 1]]), 1).points.ravel().tolist() == [25, 40, 25, 40]
    y, x = np.nonzero(test.split.images([0])[0, ..., 0] > 128)
    assert (x.mean() + 0.5, y.mean() + 0.5) == pytest.approx((25, 40), abs=0.6)


def test_vocs_split_file_cannot_run_code(tmp_path):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "|O", "fortran_order": False, "shape": (1,)})
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.writestr("train.npy", file.getvalue() + pickle.dumps(print))
    with pytest.raises(InputError, match=r"would run builtins\.print"):
        voc.read_split(tmp_path / "x.npz")


@pytest.mark.parametrize("annotated", [True, False])
def test_pf_pascal_from_matlab_files_or_from_the_list_alone(annotated, tmp_path):
    top, names = tmp_path / "PF-PASCAL", "x/JPEGImages/a.jpg,x/JPEGImages/b.jpg"
    for name, points in {"a": [[1, 2], [3, 4], [5, 6]], "b": [[7, 8], [np.nan] * 2, [9, 10]]}.items():
        photo(top / f"JPEGImages/{name}.jpg")
        if annotated:
            (top / "Annotations/bird").mkdir(parents=True, exist_ok=True)
            scipy.io.savemat(top / f"Annotations/bird/{name}.mat", {"kps": points, "bbox": [[1, 1, 50, 30]]})
    (top / "test_pairs.csv").write_text(f"source_image,target_image,class,XA,YA,XB,YB\n{names},3,1;5,2;6,7;9,8;10\n")
    (top / "train_pairs.csv").write_text(f"source_image,target_image,class,flip\n{names},3,1\n")
    prepared = prepare("pf_pascal", tmp_path)
    test = pairs(prepared, "test")
    assert test.split.categories == ["bird"] and ("train" in prepared.splits) == annotated
    assert aligned(test.split, *test.all().pairs) == [[1, 2, 7, 8], [5, 6, 9, 10]]
    if annotated:
        assert aligned(pairs(prepared, "train").split, (0, 1)) == [[55, 6, 51, 10], [59, 2, 53, 8]]


@pytest.mark.slow
def test_real_willow_has_the_standard_split(real_data):
    prepared = prepare("willow", real_data("WILLOW-ObjectClass"))
    assert np.bincount(pairs(prepared, "test").split.category).tolist() == [20, 30, 88, 20, 46]
    assert [len(pairs(prepared, name).all().pairs) for name in ("train", "test")] == [950, 5678]


@pytest.mark.slow
def test_real_pf_willow_shows_none_of_the_photos_kept_for_training(real_data):
    test = pairs(prepare("pf_willow", real_data("PF-WILLOW")), "test", size=24)
    prepared = prepare("willow", real_data("WILLOW-ObjectClass"))
    assert len(test.all().pairs) == 900

    def likeness(name):
        splits = test.split, pairs(prepared, name, size=24).split
        a, b = (split.images(np.arange(len(split))).reshape(len(split), -1) for split in splits)
        return np.corrcoef(a, b)[: len(a), len(a) :]

    assert np.maximum(likeness("train").max(1), likeness("test").max(1)).min() > 0.98  # so a copy would be seen
    apart = likeness("not_in_pf_willow")
    assert apart.shape == (100, 232) and apart.max() < 0.98


@pytest.mark.slow
def test_real_spair_sample_agrees_with_its_pair_files(real_data, tmp_path):
    archive = real_data("samples/SPair-71k-sample.tar.gz")
    shutil.unpack_archive(archive, tmp_path, filter="data")
    test = pairs(prepare("spair", archive.parent), "test")
    found = {tuple(test.split.names[i] + ".jpg" for i in pair): pair for pair in test.all().pairs}
    files = sorted((tmp_path / "SPair-71k/PairAnnotation/test").glob("*.json"))
    assert len(found) == len(files) == 6
    for expected in (json.loads(path.read_text()) for path in files):
        pair = found[expected["src_imname"], expected["trg_imname"]]
        assert aligned(test.split, pair) == sorted(np.c_[expected["src_kps"], expected["trg_kps"]].tolist())
        assert [list(test.split.frames[i].box) for i in pair] == [expected["src_bndbox"], expected["trg_bndbox"]]
        assert test.difficulty(pair[None]).tolist() == [[expected[name] for name in DIFFICULTIES]]
    assert Pairs(test.split, 3).all().left_out == 1


@pytest.mark.slow
def test_real_voc_filter_reproduces_the_standard_lists(real_data, tmp_path):
    shutil.unpack_archive(real_data("samples/PascalVOC-split-and-boxes.tar.gz"), tmp_path, filter="data")
    top = tmp_path / "PascalVOC"
    objects, standard = (
        top / "TrainVal/VOCdevkit/VOC2011/Annotations",
        json.loads((top / "voc2011_filtered_lists.json").read_text()),
    )
    present, checked = {path.stem for path in objects.iterdir()}, 0
    for split, entries in voc.read_split(top / "voc2011_pairs.npz").items():
        entries = {entry for entry in entries if entry.split("/")[1].rsplit("_", 1)[0] in present}
        assert {x for x in entries if voc.is_kept(x, objects)} == entries & {
            x for group in standard[split] for x in group
        }
        checked += len(entries)
    assert checked == 19_638


@pytest.mark.slow
def test_real_pf_pascal_test_list(real_data, tmp_path):
    top = shutil.copytree(real_data("samples/PF-PASCAL-pair-lists"), tmp_path / "PF-PASCAL")
    top.chmod(0o755)
    for line in (top / "test_pairs.csv").read_text().splitlines()[1:]:
        for name in line.split(",")[:2]:
            photo(top / "JPEGImages" / name.split("/")[-1], (300, 300))
    test = pairs(prepare("pf_pascal", tmp_path), "test")
    assert len(test.all().pairs) == 299 and test.split.shared_counts(test.all().pairs).sum() == 2414


def test_a_tar_file_that_is_cut_within_a_header_is_refused(tmp_path):
    for name in "ab":
        (tmp_path / "files" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "files" / name).write_text(name)
    whole = Path(shutil.make_archive(tmp_path / "whole", "tar", tmp_path / "files"))
    with tarfile.open(whole) as tar:
        (tmp_path / "cut.tar").write_bytes(whole.read_bytes()[: tar.getmembers()[-1].offset + 100])
    source._unpack(whole, tmp_path / "out")
    with pytest.raises(InputError, match="damaged or incomplete"):
        source._unpack(tmp_path / "cut.tar", tmp_path / "out")
