import keras
import numpy as np
import pytest
from commands import create_blobs
from PIL import Image

import bfnet
from defenselab.config import DataConfig
from defenselab.data import arrays, imagenet, sources
from defenselab.data.classes import match_classes
from defenselab.data.images import ResizeAndCenterCrop, read_image
from defenselab.models.networks import build_network
from prefilter.errors import InputError

ORANGE = Image.new("RGB", (40, 24), (240, 120, 20))


def test_mnist_sample_is_balanced_and_disjoint():
    train, test = (
        sources.load_train(DataConfig(dataset="mnist_sample")),
        sources.load_test(DataConfig(dataset="mnist_sample")),
    )
    assert np.bincount(train.labels).tolist() == [400] * 10 and np.bincount(test.labels).tolist() == [100] * 10
    assert not set(train.ids) & set(test.ids)


def test_tensorflow_datasets_gives_the_real_cifar10(real_data):
    data, plain = (
        sources.load_test(DataConfig(dataset="cifar10", data_dir=str(real_data / "tfds"))),
        np.load(real_data / "cifar10.npz"),
    )
    np.testing.assert_array_equal(data.read(), plain["x_test"])
    np.testing.assert_array_equal(data.labels, plain["y_test"].ravel())
    assert data.class_names[0] == "airplane"


def test_tensorflow_datasets_has_its_urls_offline():
    import tensorflow_datasets as tfds

    assert any("cifar-10" in url for url in tfds.builder_cls("cifar10").url_infos)


def test_a_failed_download_points_at_local_data(monkeypatch, tmp_path):
    import tensorflow_datasets as tfds

    def refuse(self):
        raise ConnectionError("a\nlong\nstory")

    monkeypatch.setattr(tfds.core.DatasetBuilder, "download_and_prepare", refuse)
    with pytest.raises(InputError, match=r"^Could not download cifar10 .*`data_dir.*\.$"):
        sources.load_train(DataConfig(dataset="cifar10", data_dir=str(tmp_path)))


@pytest.mark.parametrize("convert", [lambda x: x, lambda x: x[..., 0], lambda x: x / 255])
def test_npz_forms_give_the_same_pixels(convert, tmp_path):
    images, labels = create_blobs(6, 0)
    np.savez_compressed(tmp_path / "d.npz", x=convert(images[..., :1]), y=np.eye(3)[labels])
    data = sources.load_test(DataConfig(dataset=str(tmp_path / "d.npz")))
    np.testing.assert_allclose(data.read() / data.read().max(), images[..., :1] / images[..., :1].max(), atol=1e-6)
    np.testing.assert_array_equal(data.labels, labels)


@pytest.mark.parametrize(
    "content, message",
    [
        ({"x": np.full((2, 8, 8), 200.5), "y": [0, 1]}, "200"),
        ({"x": np.zeros((2, 2, 8, 8), np.uint8), "y": [0, 1]}, "height, width"),
        ({"x": np.array([{}, {}]), "y": [0, 1]}, "pickle"),
        ({"pictures": [0]}, "pictures"),
    ],
)
def test_bad_npz_files_are_named(content, message, tmp_path):
    np.savez(tmp_path / "bad.npz", **content)
    with pytest.raises(InputError, match=f"bad.npz.*{message}"):
        sources.load_test(DataConfig(dataset=str(tmp_path / "bad.npz")))


def test_an_archive_over_the_limit_is_refused_unread(dataset, monkeypatch):
    monkeypatch.setattr(arrays, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(InputError, match="limit"):
        sources.load_train(DataConfig(dataset=str(dataset)))


def test_ordinary_image_files_load_alike(tmp_path):
    for name in ("a b", "猫"):
        (tmp_path / name).mkdir()
    ORANGE.convert("CMYK").save(tmp_path / "a b/cmyk.jpg", quality=98)
    ORANGE.convert("RGBA").save(tmp_path / "a b/png.JPEG", "PNG")
    ORANGE.quantize(4).save(tmp_path / "a b/palette.PNG")
    ORANGE.resize((300, 500)).save(tmp_path / "a b/größer.webp", lossless=True)
    Image.new("L", (9, 9), 100).save(tmp_path / "猫/gray.jpeg")
    Image.fromarray(np.full((9, 9), 100 * 257, np.uint16)).save(tmp_path / "猫/deep.png")
    for stray in (".DS_Store", "a b/.DS_Store", "a b/._cmyk.jpg", "猫/Thumbs.db"):
        (tmp_path / stray).write_bytes(b"\0")
    data = sources.load_test(DataConfig(dataset=str(tmp_path)), transform=ResizeAndCenterCrop(16, 16))
    assert data.class_names == ("a b", "猫") and data.labels.tolist() == [0, 0, 0, 0, 1, 1]
    expected = np.array([(240, 120, 20)] * 4 + [(100, 100, 100)] * 2)[:, None, None]
    np.testing.assert_allclose(data.read(), np.broadcast_to(expected, (6, 16, 16, 3)), atol=3)


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    ORANGE.save(tmp_path / "turned.jpg", exif=exif)
    assert read_image(tmp_path / "turned.jpg").shape == (40, 24, 3)


@pytest.mark.parametrize("name", ["cut.jpg", "cut.png", "cut.webp"])
@pytest.mark.parametrize("fraction", [0, 0.7])
def test_a_truncated_image_is_named(name, fraction, tmp_path):
    path = tmp_path / name
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=name):
        read_image(path)


def write_classes(root, *names):
    for name in names:
        (root / name).mkdir(parents=True)
        ORANGE.save(root / name / "1.png")
    return sources.load_test(DataConfig(dataset=str(root)))


@pytest.mark.parametrize(
    "names, model_names, class_count, expected",
    [
        (["dog"], ["cat", "dog"], 2, [1]),
        (["Cat", "DOG"], ["dog", "cat"], 2, [1, 0]),
        (["n01440764", "n15075141"], [], 1000, [0, 999]),
        (["goldfish", "tench"], imagenet.get_wordnet_ids(), 1000, [1, 0]),
        (["10", "2"], [], 12, [10, 2]),
        (["007"], [], 12, [7]),
        (["cat", "dog"], [], 2, [0, 1]),
        (sorted(map(str, range(1, 11))), [], 10, [0, 9, *range(1, 9)]),
    ],
)
def test_classes_are_matched_by_name(names, model_names, class_count, expected, tmp_path):
    assert match_classes(write_classes(tmp_path, *names), model_names, class_count).labels.tolist() == expected


@pytest.mark.parametrize("model_names, message", [(("cat", "bird", "fish"), "'dog'"), ((), "ambiguous")])
def test_classes_that_do_not_match_are_named(model_names, message, tmp_path):
    with pytest.raises(InputError, match=message):
        match_classes(write_classes(tmp_path, "cat", "dog"), model_names, 3)


@pytest.mark.parametrize(
    "keys, convert",
    [
        (("x", "y"), lambda x: x.astype(np.int64)),
        (("X", "y"), lambda x: x.astype(np.float32)),
        (("x_val", "y_val"), lambda x: x.transpose(0, 3, 1, 2)),
        (("test_images", "test_labels"), lambda x: x.astype(np.uint16)),
        (("arr_0", "arr_1"), lambda x: x),
    ],
)
@pytest.mark.parametrize("label_type", [str, bytes])
def test_npz_files_as_people_save_them(keys, convert, label_type, tmp_path):
    images, labels = create_blobs(6, 0)
    names = np.array(["cat", "dog", "fish"], label_type)[labels]
    np.savez(tmp_path / "d.npz", **dict(zip(keys, (convert(images), names), strict=True)))
    data = sources.load_test(DataConfig(dataset=str(tmp_path / "d.npz")))
    np.testing.assert_array_equal(data.read(), images)
    assert data.labels.tolist() == labels.tolist() and data.class_names == ("cat", "dog", "fish")


@pytest.mark.parametrize("name, mode", [("a.png", "RGBA"), ("a.png", "LA"), ("a.webp", "RGBA")])
def test_transparency_is_composited_on_white(name, mode, tmp_path):
    strokes = np.zeros((4, 4, 4), np.uint8)
    strokes[0, :, 3] = 255
    Image.fromarray(strokes).convert(mode).save(tmp_path / name, lossless=True)
    assert read_image(tmp_path / name, 1)[:, 0, 0].tolist() == [0, 255, 255, 255]


def test_no_image_file_is_skipped_silently(tmp_path, caplog):
    write_classes(tmp_path / "data", "cat")
    write_classes(tmp_path / "elsewhere", "more")
    (tmp_path / "data/cat/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/cat/cycle").symlink_to(tmp_path / "data")
    for name in ("cat/2.avif", "cat/3.jp2", "cover.png"):
        ORANGE.save(tmp_path / "data" / name)
    source = DataConfig(dataset=str(tmp_path / "data"))
    np.testing.assert_allclose(sources.load_test(source).read()[:, 0, 0], [(240, 120, 20)] * 4, atol=3)
    assert "cover.png" in caplog.text
    (tmp_path / "data/cat/4.HEIC").touch()
    with pytest.raises(InputError, match=r"4\.HEIC"):
        sources.load_test(source)


def store_tfds(path, names, **options):
    import tensorflow_datasets as tfds

    features = {"image": tfds.features.Image(shape=(12, 12, 3)), "label": tfds.features.ClassLabel(names=names)}
    examples = [(i, {"image": image, "label": i}) for i, image in enumerate(create_blobs(len(names), 0)[0])]
    features, splits = tfds.features.FeaturesDict(features), {"validation": examples}
    tfds.dataset_builders.store_as_tfds_dataset(
        "mine", "1.0.0", features, splits, data_dir=str(path), disable_shuffling=True, **options
    )
    return DataConfig(dataset="mine", data_dir=str(path))


def test_tfds_labels_are_matched_by_name(tmp_path):
    data = sources.load_test(store_tfds(tmp_path, ["n01440764", "n02102040", "n03888257"]))
    assert match_classes(data, imagenet.get_wordnet_ids(), 1000).labels.tolist() == [0, 217, 701]


def test_tfds_array_records_get_a_clear_error(tmp_path):
    with pytest.raises(InputError, match=r"array_record.*TFRecord"):
        sources.load_test(store_tfds(tmp_path, ["a", "b"], file_format="array_record"))


def test_a_manual_download_gives_its_instructions(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    with pytest.raises(InputError, match=r"(?s)manual download.*ILSVRC2012_img_val\.tar"):
        sources.load_test(DataConfig(dataset="imagenet2012", data_dir=str(tmp_path)))


def test_channels_first_in_the_keras_config_changes_nothing():
    images, expected = create_blobs(2, 0)[0] / np.float32(255), build_network("cifar_cnn", (12, 12, 3), 3)
    keras.config.set_image_data_format("channels_first")
    try:
        actual = build_network("cifar_cnn", (12, 12, 3), 3)(bfnet.AdaptiveFilter([(1, 1, 1)])(images))
    finally:
        keras.config.set_image_data_format("channels_last")
    np.testing.assert_allclose(actual, expected(images), atol=1e-6)
