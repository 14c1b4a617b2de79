import dataclasses
import importlib.util
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest
from PIL import Image

from sbmtl_jax.data.benchmarks.classes import CROPDISEASE, EUROSAT
from sbmtl_jax.data.episodes import data_fingerprint
from sbmtl_jax.data.images.loading import UnreadableImage, load_image
from sbmtl_jax.data.sets import ImageSet, LabelColumns
from sbmtl_jax.data.sources import open_images, validation_beside
from sbmtl_jax.data.tfds import prepared
from sbmtl_jax.data.tfds.prepared import prepare
from sbmtl_jax.data.tfds.records import Records
from sbmtl_jax.errors import InputError
from sbmtl_jax.threads import map_ahead

array_record = pytest.importorskip("array_record.python.array_record_module")
tfds = pytest.importorskip("tensorflow_datasets")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "store"))


def photos(classes=("b", "é, a"), count=4):
    rng = np.random.default_rng(0)
    for name in classes:
        Path("photos", name).mkdir(parents=True)
        for i in range(8, 8 + count):
            pixels = rng.integers(256, size=(20, 30, 3) if i % 2 else (9, 9), dtype=np.uint8)
            Image.fromarray(pixels).save(f"photos/{name}/{i}.jpg")
    return open_images("photos")


def assert_same(found, data, size=16):
    assert data_fingerprint(found) == data_fingerprint(data)
    assert (found.benchmark, found.augmentation) == (data.benchmark, data.augmentation)
    frames = map_ahead(lambda image: load_image(image, size), list(found.images) * 2, 4)
    for frame, image in zip(frames, list(data.images) * 2, strict=True):
        np.testing.assert_array_equal(frame, load_image(image, size))


def native(folder, data, file_format, name_key="filename", splits=("train",), labelled=True):
    """A data set as TFDS's builders leave it: shuffled, with the original bytes."""
    folder = Path("store", folder).absolute()
    folder.mkdir(parents=True)
    classes = data.classes[::-1]
    features = {"image": tfds.features.Image(), name_key: tfds.features.Text()}
    features |= {"label": tfds.features.ClassLabel(names=classes)} if labelled else {}
    identity = tfds.core.DatasetIdentity("native", tfds.core.Version(folder.name), str(folder), "")
    info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))
    info.set_file_format(file_format)
    infos = []
    for split in splits:
        shards = np.array_split(np.random.default_rng(0).permutation(len(data)), 2)
        for number, shard in enumerate(shards):
            records = []
            for i in shard:
                path, label = data.images[i], data.classes[data.labels[i]]
                example = {"image": io.BytesIO(path.read_bytes()), name_key: path.name}
                example |= {"label": -1 if split == "test" else label} if labelled else {}
                records.append(info.features.serialize_example(example))
            write_shard(folder / f"native-{split}.{file_format}-0000{number}-of-00002", records)
        infos.append(tfds.core.SplitInfo(split, list(map(len, shards)), num_bytes=1))
    info.set_splits(tfds.core.SplitDict(infos))
    info.write_to_directory(folder)


def write_shard(path, records):
    if "tfrecord" in path.name:
        path.write_bytes(
            b"".join(len(r).to_bytes(8, "little") + b"0000" + r + b"0000" for r in records)
        )
        return
    writer = array_record.ArrayRecordWriter(str(path), "group_size:1")
    for record in records:
        writer.write(record)
    writer.close()


def test_a_prepared_set_equals_its_source(monkeypatch):
    monkeypatch.setattr(prepared, "_SHARD_RECORDS", 3)
    groups = np.arange(8, dtype=np.int32)[::-1] // 3
    data = dataclasses.replace(photos(), groups=groups, benchmark="chestx", augmentation="chestx")
    prepare({"train": data}, "1 first", 16)
    shutil.move("1 first", "store/mine")
    for spec in ("tfds:mine", "tfds:mine:1.0.0", "tfds:store/mine", "store/mine/1.0.0"):
        assert_same(open_images(spec), data)
        assert validation_beside(spec) is None
    with pytest.raises(InputError, match="--group_column"):
        open_images("tfds:mine", LabelColumns(group_column="patient"))


def test_tfds_itself_reads_a_prepared_set():
    arrays = [np.full((4, 4), level, np.uint8) for level in (7, 9)]
    prepare({"train": ImageSet(arrays, np.array([1, 0]), ("a", "b"), ["x", "y"])}, "out", 8)
    example = tfds.builder_from_directory("out/1.0.0").as_data_source("train")[0]
    assert (example["label"], example["filename"]) == (1, b"x")
    np.testing.assert_array_equal(example["image"], np.full((8, 8, 3), 7))


def test_opening_reads_no_record(monkeypatch):
    prepare({"train": photos()}, "out", 16)
    monkeypatch.delattr(Records, "features")
    assert len(list(open_images("out").images)) == 8


def test_a_second_run_changes_nothing():
    data = photos()
    prepare({"train": data}, "out", 16)
    prepare({"train": data}, "out", 16, advance=pytest.fail)
    with pytest.raises(InputError, match="holds 16 px images"):
        prepare({"train": data}, "out", 8)
    Image.new("L", (3, 3)).save(data.images[0])
    with pytest.raises(InputError, match="holds other images"):
        prepare({"train": data}, "out", 16)


def test_other_things_are_not_overwritten():
    splits = {"train": photos()}
    with pytest.raises(InputError, match="holds other files"):
        prepare(splits, "photos")
    with pytest.raises(InputError, match="is a file"):
        prepare(splits, "photos/b/8.jpg")
    Path("out").mkdir()
    with filelock.FileLock("out/.lock"), pytest.raises(InputError, match="Another run"):
        prepare(splits, "out")


def test_a_failed_or_killed_run_leaves_no_data_set():
    data = photos()
    good = data.images[-1].read_bytes()
    data.images[-1].write_bytes(good[:100])
    with pytest.raises(UnreadableImage, match=r"9\.jpg"):
        prepare({"train": data}, "out", 16)
    assert {path.name for path in Path("out").iterdir()} <= {".lock"}
    data.images[-1].write_bytes(good)
    Path("out/.incomplete").mkdir()
    Path("out/.incomplete/left").touch()
    prepare({"train": data}, "out", 16)
    assert_same(open_images("out"), data)
    assert not list(Path("out").rglob("left"))


def test_damage_and_newer_formats_are_explained():
    prepare({"train": photos()}, "out", 16)
    (shard,) = Path("out/1.0.0").glob("*array_record*")
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(InputError, match=r"b/10\.jpg in out.*damaged"):
        load_image(open_images("out").images[0], 16)
    shard.unlink()
    with pytest.raises(InputError, match="is missing"):
        open_images("out")
    for index, message in (({"format": 2}, "in format 2"), ({"format": 1}, "damaged")):
        Path("out/1.0.0/sbmtl.json").write_text(json.dumps(index))
        with pytest.raises(InputError, match=message):
            open_images("out")


def test_a_platform_without_array_record_is_explained(monkeypatch):
    data = photos()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="WSL"):
        prepare({"train": data}, "out")


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_eurosat_from_tfds_equals_its_folder(file_format):
    data = photos(EUROSAT, count=3)
    native("eurosat/rgb/2.0.0", data, file_format)
    assert data.benchmark == "eurosat"
    for spec in ("tfds:eurosat/rgb", "tfds:eurosat"):
        assert_same(open_images(spec), data)


def test_plant_village_follows_the_rules():
    leaves = list(CROPDISEASE)[:5]
    data = photos([*leaves, "Background_without_leaves"], count=1)
    whole = dataclasses.replace(
        data,
        images=[*data.images, Path("photos/Background_without_leaves/8.jpg")],
        labels=np.arange(6),
        classes=(*leaves, "Background_without_leaves"),
    )
    native("plant_village/1.0.2", whole, "tfrecord", "image/filename")
    assert data.augmentation == "cropdisease"
    assert_same(open_images("tfds:plant_village"), data)


def test_mistakes_with_tfds_sets_are_explained():
    data = photos()
    native("two/a/1.0.0", data, "tfrecord", splits=("train", "test"))
    native("two/b/1.0.0", data, "tfrecord", labelled=False)
    assert len(open_images("tfds:two/a")) == 8
    shard = next(Path("store/two/a/1.0.0").glob("native-train*"))
    shard.write_bytes(shard.read_bytes()[:-9])
    for spec, message in {
        "tfds:": "needs a name",
        "tfds:mnist": "none is downloaded",
        "tfds:two": "tfds:two/a or tfds:two/b",
        "tfds:two/a": "damaged",
        "tfds:two/a#val": "#train or #test",
        "tfds:two/a#test": "under two classes",
        "tfds:two/b": "one image and one class label",
    }.items():
        with pytest.raises(InputError, match=message):
            open_images(spec)


def test_tfds_is_imported_only_when_asked_for():
    photos()
    code = (
        "import sys; from sbmtl_jax.data.sources import open_images; open_images('photos');"
        "sys.exit('tensorflow_datasets' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_deep_images_are_prepared_under_one_window():
    images = [np.full((4, 4), level, np.float32) for level in (280.5, 290.5, 300.5)]
    data = ImageSet(images, np.arange(3, dtype=np.int32), tuple("abc"), list("xyz"))
    prepare({"train": data}, Path("out"), 16)
    assert [load_image(x, 16)[0, 0, 0] for x in open_images("out").images] == [21, 128, 234]
