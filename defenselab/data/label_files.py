"""Label files: a table with a row for each image, read by its header. Two possible readings are an error."""

import collections
import csv
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from defenselab.data.classes import is_missing_value, normalize_name
from prefilter.errors import InputError

_SUFFIXES = (".txt", ".csv", ".tsv")
_WORDNET_ID = re.compile(r"n\d{8}(?= |$)", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"(\d+)([.,]0{0,2})?")
# Headings, without case or punctuation. The first label pattern that matches takes precedence.
_LABEL_HEADINGS = (re.compile("labels?"), re.compile("(true)?(label|class|category|target)(e?s|name|id|index)?|wnid"))
_SPLIT_HEADING = re.compile("split|set|subset|partition|usage")
_ROW_INDEX_HEADING = re.compile(r"|unnamed\d*|index")


class LabelRow(NamedTuple):
    label: str
    split: str = ""


def list_label_files(directory: Path) -> list[Path]:
    return sorted(
        path
        for path in directory.glob("[!.]*")
        if path.suffix.lower() in _SUFFIXES and path.stem.lower() not in ("readme", "license")
    )


def find_label_file(directory: Path, root: Path) -> Path:
    """Looks in a split's `directory`, then in `root` for a file that is named after it, then for the only file."""
    in_root = list_label_files(root)
    paths = (
        list_label_files(directory)
        or [path for path in in_root if directory.name.lower() in path.stem.lower()]
        or in_root
    )
    if len(paths) != 1:
        raise InputError(
            f"Expected {directory} to hold a directory per class, or one label file. Found {len(paths)} label files: "
            "name one with `label_file`."
        )
    return paths[0]


class _ImageIndex:
    """Finds the images that a cell names, by any trailing part of their path, with or without the suffix."""

    def __init__(self, root: Path, paths: Sequence[Path]) -> None:
        self._paths: dict[str, list[Path]] = collections.defaultdict(list)
        self._directory_names = {part.casefold() for path in paths for part in path.relative_to(root).parts[:-1]}
        for path in paths:
            parts = unicodedata.normalize("NFC", path.relative_to(root).as_posix()).split("/")
            for name in ("/".join(parts[start:]) for start in range(len(parts))):
                for key in {name, name.removesuffix(path.suffix)}:
                    self._paths[key].append(path)
                    self._paths["\0" + normalize_name(key)].append(path)

    def find(self, cell: str) -> list[Path]:
        parts = re.split(r"[/\\]", cell)
        for start in range(len(parts)):
            key = "/".join(parts[start:])
            if paths := self._paths.get(key) or self._paths.get("\0" + normalize_name(key)):
                return paths
            if parts[start].casefold() in self._directory_names:  # train/1.png is not test/1.png.
                break
        return []


def read_label_file(path: Path, root: Path, images: Sequence[Path], required: Sequence[Path]) -> dict[Path, LabelRow]:
    """Returns the row of each image in `required`, a subset of the `images` under `root`. Other rows are skipped."""
    index = _ImageIndex(root, images)
    rows = _parse_rows(path, index)
    data_rows = {number: row for number, row in enumerate(rows, 1) if _names_an_image(row, index)}
    if not data_rows:
        return _read_positional_labels(path, [row[0] for row in rows if any(row)], required)
    width = max(map(len, data_rows.values()))
    data_rows = {number: row + [""] * (width - len(row)) for number, row in data_rows.items()}
    header = _find_header(rows[: min(data_rows) - 1], width)
    columns = [column for column in range(width) if any(row[column] for row in data_rows.values())]
    split_column = next((column for column in columns if _SPLIT_HEADING.fullmatch(header[column])), None)
    if any(header):  # pandas writes its row index in a column without a heading.
        named_columns = [column for column in columns if not _ROW_INDEX_HEADING.fullmatch(header[column])]
        columns = named_columns if len(named_columns) > 1 else columns
    columns = [column for column in columns if column != split_column]
    label_columns = next(
        filter(None, ([c for c in columns if pattern.fullmatch(header[c])] for pattern in _LABEL_HEADINGS)), []
    )
    image_column = _find_image_column(
        path, data_rows, [column for column in columns if column not in label_columns], index
    )
    label_columns = label_columns or [column for column in columns if column != image_column]
    if len(label_columns) != 1:
        raise InputError(
            f"{path}: expected one other column, or one headed 'label'. Found columns {[c + 1 for c in label_columns]}."
        )

    labels, required_set = dict[Path, LabelRow](), set(required)
    for number, row in data_rows.items():
        split = "" if split_column is None else row[split_column].lower()
        matches = index.find(row[image_column])
        matches = (index.find(f"{split}/{row[image_column]}") or matches) if len(matches) > 1 and split else matches
        if len(matches) > 1:
            raise InputError(
                f"{path}, row {number}: {row[image_column]!r} may be {matches[0]} or {matches[1]}. Give its path."
            )
        if matches and matches[0] in required_set:
            label = _parse_label(row[label_columns[0]], f"{path}, row {number}")
            if normalize_name(labels.setdefault(matches[0], LabelRow(label, split)).label) != normalize_name(label):
                raise InputError(f"{path}, row {number}: {matches[0].name} has two different labels.")
    if missing := [image for image in required if image not in labels]:
        raise InputError(f"{path} has no label for {len(missing)} of the images, such as {missing[0]}.")
    return labels


def _parse_rows(path: Path, index: _ImageIndex) -> list[list[str]]:
    """Uses the separator under which the most rows name an image."""
    try:
        lines = [
            line.strip(" ") for line in unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig")).splitlines()
        ]
        readings = [list(csv.reader(lines, delimiter=separator, skipinitialspace=True)) for separator in ",;\t| "]
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except csv.Error as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    readings.append([line.rsplit(None, 1) for line in lines])  # A file name may contain spaces.
    stripped = ([list(map(_clean_cell, row)) for row in rows] for rows in readings)
    return max(stripped, key=lambda rows: sum(_names_an_image(row, index) for row in rows))


def _clean_cell(cell: str) -> str:
    """A spreadsheet may write 3 as 3.0 or 3,0."""
    number = _WHOLE_NUMBER.fullmatch(cell.strip())
    return number[1] if number else cell.strip()


def _names_an_image(row: Sequence[str], index: _ImageIndex) -> bool:
    return len(row) > 1 and any(index.find(cell) for cell in row if cell)


def _find_header(leading_rows: Sequence[Sequence[str]], width: int) -> list[str]:
    """Of the rows above the data, returns the last with a label heading, or else the last that has only words."""
    rows = [
        [re.sub(r"[\W_]", "", cell.lower()) for cell in row]
        for row in reversed(leading_rows)
        if sum(map(bool, row)) > 1
    ]
    headers = [row for row in rows if any(map(_LABEL_HEADINGS[1].fullmatch, row))]
    headers += [row for row in rows if not any(cell.isdecimal() for cell in row)]
    return [*(headers[0] if headers else []), *[""] * width][:width]


def _find_image_column(path: Path, rows: dict[int, list[str]], columns: Sequence[int], index: _ImageIndex) -> int:
    """Prefers names with a suffix, which a row number or a label cannot match by chance, then the most matches."""
    matches = {column: [index.find(row[column]) for row in rows.values()] for column in columns}

    def rate(column: int) -> tuple[bool, int]:
        has_suffix = any(
            PurePosixPath(row[column]).suffix
            for row, paths in zip(rows.values(), matches[column], strict=True)
            if paths
        )
        return has_suffix, len({image for paths in matches[column] for image in paths})

    if not columns:
        raise InputError(f"{path} has no column of file names.")
    best = max(columns, key=rate)
    for other in (column for column in columns if rate(column) == rate(best) and matches[column] != matches[best]):
        raise InputError(
            f"{path}: both column {best + 1} and column {other + 1} may name the images. Remove one, or add a header."
        )
    return best


def _parse_label(cell: str, location: str) -> str:
    if is_missing_value(cell):
        raise InputError(f"{location}: the label {cell!r} is a missing value. Label that image, or remove it.")
    wordnet_id = _WORDNET_ID.match(cell)  # In Kaggle's file, boxes follow it.
    return wordnet_id[0] if wordnet_id else cell


def _read_positional_labels(path: Path, cells: Sequence[str], images: Sequence[Path]) -> dict[Path, LabelRow]:
    if not cells or not all(_WORDNET_ID.fullmatch(cell) for cell in cells):
        raise InputError(
            f"{path} names none of the images. Expected rows such as '{images[0].name},3', or one WordNet id "
            "on each line. Bare numbers are ambiguous: ImageNet's devkit numbers the classes in another order."
        )
    if len(cells) != len(images):
        raise InputError(f"{path} has {len(cells)} labels without file names, for {len(images)} images.")
    return dict(zip(images, map(LabelRow, cells), strict=True))
