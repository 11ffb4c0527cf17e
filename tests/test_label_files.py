import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from defenselab.config import DataConfig
from defenselab.data import sources
from prefilter.errors import InputError

IDS = np.random.default_rng(0).permutation(12).tolist()
NAMES = ("cat", "dog", "fish")
# Each table gives image N.png the class NAMES[N % 3], or the number N % 3.
TABLES = {
    "pandas": [["", "id", "label"], *([row, i, i % 3] for row, i in enumerate(IDS))],
    "pandas, saved twice": [
        ["", "Unnamed: 0", "label", "id"],
        *([row, row, NAMES[i % 3], i] for row, i in enumerate(IDS)),
    ],
    "numbers with a point": [["id", "label"], *([f"{i}.0", f"{i % 3}.0"] for i in IDS)],
    "no header": [[f"{i}.png", NAMES[i % 3]] for i in IDS],
    "label first": [["class", "file"], *([i % 3, f"images/{i}.png"] for i in IDS)],
    "other columns": [["image_id", "width", "Label"], *([i, 4, NAMES[i % 3]] for i in IDS)],
    "other headings": [["id", "breed"], *([i, NAMES[i % 3]] for i in IDS)],
}


def write_images(directory, ids=IDS):
    directory.mkdir(exist_ok=True)
    for index in ids:
        Image.new("L", (4, 4), index).save(directory / f"{index % 12}.png")


def write_table(path, rows, separator=",", line_end="\n"):
    path.write_text("".join(separator.join(map(str, row)) + line_end for row in rows), newline="")


def assert_correct_labels(directory, split_name="test", expected_ids=IDS, **options):
    data = sources.read_split(DataConfig(dataset=str(directory), **options), split_name, None)[0]
    ids = data.read()[:, 0, 0, 0]
    assert sorted(ids) == sorted(expected_ids) and data.labels.tolist() == (ids % 3).tolist()


@pytest.mark.parametrize("name", TABLES)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    separator=st.sampled_from(",;\t|"),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    change_case=st.sampled_from([str, str.upper, str.title]),
    title=st.sampled_from([[], [["My labels"]], [["Exported by", "Ann"], []]]),
    empty_row=st.sampled_from([[], [[]], [["", "", ""]]]),
)
def test_each_kind_of_table_in_each_dialect(name, separator, line_end, change_case, title, empty_row, tmp_path):
    write_images(tmp_path)
    rows = [[change_case(str(cell)) for cell in row] for row in TABLES[name]]
    write_table(tmp_path / "labels.csv", [*title, *rows[:5], *empty_row, *rows[5:], *empty_row], separator, line_end)
    assert_correct_labels(tmp_path)


def test_spellings_of_one_label_are_one_class(tmp_path):
    write_images(tmp_path)
    write_table(
        tmp_path / "labels.csv",
        [[name, label.upper() if name == "1.png" else f"{label}\xa0"] for name, label in TABLES["no header"]],
    )
    assert_correct_labels(tmp_path)


@pytest.mark.parametrize("value", ["#N/A", "NA", "nan", "#REF!", ""])
def test_a_missing_label_names_its_row(value, tmp_path):
    write_images(tmp_path)
    write_table(tmp_path / "labels.csv", [*TABLES["no header"][:2], [f"{IDS[2]}.png", value], *TABLES["no header"][3:]])
    with pytest.raises(InputError, match=r"row 3.*missing value"):
        assert_correct_labels(tmp_path)


@pytest.mark.parametrize("header", [[], [["row", "id", "label"]]])
def test_two_columns_that_may_name_the_images_are_refused(header, tmp_path):
    write_images(tmp_path)
    write_table(tmp_path / "labels.csv", header + TABLES["pandas"][1:])
    with pytest.raises(InputError, match="column 1 and column 2"):
        assert_correct_labels(tmp_path)


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("has_split_column", [False, True])
def test_split_directories_with_one_label_file(is_named, has_split_column, tmp_path):
    splits = {"train": range(12), "test": range(12, 18)}
    for name, ids in splits.items():
        write_images(tmp_path / name, ids)
    rows = [
        [f"{i % 12}.png", i % 3, name] if has_split_column else [f"{name}/{i % 12}.png", i % 3]
        for name, ids in splits.items()
        for i in ids
    ]
    write_table(tmp_path / "labels.csv", [["file", "label", "split"][: 2 + has_split_column], *rows])
    for name, ids in splits.items():
        assert_correct_labels(tmp_path, name, ids, label_file=str(tmp_path / "labels.csv") if is_named else None)


def test_a_split_column_divides_one_directory(tmp_path):
    write_images(tmp_path / "images")
    write_table(
        tmp_path / "labels.csv",
        [["file", "label", "set"], *([f"{i}.png", i % 3, "train" if i < 9 else "Val"] for i in IDS)],
    )
    assert_correct_labels(tmp_path, "train", range(9))
    assert_correct_labels(tmp_path, "test", range(9, 12))


def test_split_directories_without_labels_are_not_classes(tmp_path):
    for name in ("train", "test"):
        write_images(tmp_path / name)
    with pytest.raises(InputError, match="no class directories"):
        assert_correct_labels(tmp_path)
