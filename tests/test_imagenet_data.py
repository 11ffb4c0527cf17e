import io
import tarfile

import numpy as np
import pytest
from PIL import Image

from defenselab.config import DataConfig
from defenselab.data import imagenet, sources
from defenselab.data.classes import match_classes
from defenselab.data.images import ResizeAndCenterCrop
from prefilter.errors import InputError

NAMES = ["b 1.JPEG", "a.JPEG", "é.png"]
CLEAN = "b 1.JPEG,999\na.JPEG,0\né.png,1\n"


@pytest.fixture
def flat(tmp_path):
    for name in NAMES:
        Image.new("RGB", (9, 9)).save(tmp_path / name)
    return tmp_path


def labels(directory, content):
    (directory / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    data = sources.load_test(DataConfig(dataset=str(directory)))
    return match_classes(data, imagenet.get_wordnet_ids(), 1000).labels.tolist()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeffsep=;\r\nMy labels;\r\n;\r\nFile;Label\r\n" + CLEAN.replace(",", ";").replace("\n", ",0\r\n") + ";\r\n",
        CLEAN.replace(",", "\t").replace("\n", "\r") + "another.JPEG\t5",
        CLEAN.replace(",", " "),
        CLEAN.replace("é", "e\u0301"),
        '"","label","path"\n1,999,"val/b 1.JPEG"\n2,0.0,C:\\val\\a.JPEG\n3, 1 ,é.png',
        "ImageId,PredictionString\nb 1,n15075141 1 2 3 4\na,n01440764 1 2 3 4 n01440764 5 6 7 8 \né,n01443537 1 2 3 4",
        "n01440764\nn15075141\nn01443537\n\n",
    ],
)
def test_label_files_as_people_save_them(content, flat):
    assert labels(flat, content) == [0, 999, 1]


@pytest.mark.parametrize(
    "content, message",
    [
        ("490\n361\n171\n", "another order"),
        ("n01440764\n", "1 labels"),
        (CLEAN.replace("a.JPEG,0\n", ""), "a.JPEG"),
        (CLEAN + "a.JPEG,3", "two different"),
        (CLEAN.replace("\n", ",7\n"), "headed"),
        (CLEAN.replace("999", "1000"), "not one of the model's"),
        (CLEAN.encode("utf-16"), "UTF-8"),
    ],
)
def test_an_ambiguous_label_file_names_the_cause(content, message, flat):
    with pytest.raises(InputError, match=message):
        labels(flat, content)


def test_classes_have_readable_names():
    names = imagenet.get_display_names(imagenet.get_wordnet_ids())
    assert (len(names), names[0], names[999]) == (1000, "tench", "toilet tissue")


def test_imagenet2012_is_read_lazily_and_skips_its_unlabeled_test_split(tmp_path):
    import tensorflow_datasets as tfds

    for split in ("val", "test"):
        with tarfile.open(tmp_path / f"ILSVRC2012_img_{split}.tar", "w") as archive:
            for number in range(1, 6):
                Image.new("RGB", (20 + number, 30), (40 * number, 0, 0)).save(file := io.BytesIO(), "JPEG")
                entry = tarfile.TarInfo(f"ILSVRC2012_{split}_{number:08d}.JPEG")
                entry.size = file.tell()
                archive.addfile(entry, io.BytesIO(file.getvalue()))
    builder = tfds.builder("imagenet2012", data_dir=tmp_path / "tfds")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(manual_dir=tmp_path, try_download_gcs=False)
    )
    theirs = list(builder.as_dataset("validation").as_numpy_iterator())
    data = sources.load_test(
        DataConfig(dataset="imagenet2012", data_dir=str(tmp_path / "tfds")), ResizeAndCenterCrop(8, 8)
    )
    assert "test" in builder.info.splits and data.labels.tolist() == [each["label"] for each in theirs]
    np.testing.assert_allclose(data.read()[:, 4, 4], [each["image"][4, 4] for each in theirs], atol=2)
    (shard,) = (tmp_path / "tfds").rglob("*validation.tfrecord*")
    shard.write_bytes(shard.read_bytes()[:-50])
    with pytest.raises(InputError, match="truncated"):
        sources.load_test(
            DataConfig(dataset="imagenet2012", data_dir=str(tmp_path / "tfds")), ResizeAndCenterCrop(8, 8)
        )
