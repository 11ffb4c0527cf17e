"""Class names: from the labels of a dataset, and matched to a model's logits."""

import collections
import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from defenselab.data import imagenet
from defenselab.data.split import Split
from prefilter.errors import InputError

# The names of each split, in order of preference.
SPLIT_NAMES = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}
_MISSING_VALUE = re.compile(r"|n/?a|nan|null|<na>|[-?]|#(n/a|[a-z/0]+[!?])", re.IGNORECASE)


def clean_text(text: str) -> str:
    """Removes invisible characters, and makes every run of whitespace one space."""
    return " ".join(re.sub("[\0\u200b\ufeff]", "", unicodedata.normalize("NFC", text)).split())


def normalize_name(name: str) -> str:
    """Ignores letter case, spacing, leading zeros, and macOS's two-character spelling of accents."""
    name = clean_text(name).casefold()
    return str(int(name)) if name.isdecimal() else name


def is_missing_value(label: str) -> bool:
    return bool(_MISSING_VALUE.fullmatch(label.strip()))


def sort_names(names: Iterable[str]) -> list[str]:
    names = list(names)
    return sorted(names, key=int if all(name.isdecimal() for name in names) else str)


def index_labels(labels: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Returns each label's index and the sorted class names. Spellings of one name merge into the most frequent."""
    spellings: dict[str, str] = {}
    for label, _ in collections.Counter(labels).most_common():
        spellings.setdefault(normalize_name(label), clean_text(label))
    names = sort_names(spellings.values())
    indices = {normalize_name(name): index for index, name in enumerate(names)}
    return np.array([indices[normalize_name(label)] for label in labels], np.int32), names


def match_classes(data: Split, model_names: Sequence[str], class_count: int) -> Split:
    """Relabels `data` with the indices of a model's logits. `model_names` is empty if the model stores none."""
    if not data.class_names:
        return dataclasses.replace(data, class_names=tuple(model_names))
    indices = _find_class_indices(data, tuple(model_names), class_count)
    names = tuple(model_names) or tuple(
        map({index: name for name, index in indices.items()}.get, range(class_count), map(str, range(class_count)))
    )
    mapping = np.array([indices.get(name, -1) for name in data.class_names], np.int32)
    return dataclasses.replace(data, labels=mapping[data.labels], class_names=names)


def _find_class_indices(data: Split, model_names: tuple[str, ...], class_count: int) -> dict[str, int]:
    used_names = [data.class_names[label] for label in np.unique(data.labels)]
    numbers = tuple(map(str, range(class_count)))
    vocabularies = [model_names, imagenet.get_display_names(model_names)]
    if not any(name.isdecimal() for name in model_names):
        vocabularies.append(numbers)
    if not model_names and class_count == 1000 and re.fullmatch(r"n\d{8}", used_names[0]):
        vocabularies.append(imagenet.get_wordnet_ids())
    for vocabulary in vocabularies:
        if set(used_names) <= set(vocabulary) and len(set(vocabulary)) == len(vocabulary):
            return {name: vocabulary.index(name) for name in used_names}
        keys = list(map(normalize_name, vocabulary))
        if all(keys.count(normalize_name(name)) == 1 for name in used_names):
            return {name: keys.index(normalize_name(name)) for name in used_names}
    if model_names and (model_names != numbers or any(name.isdecimal() for name in used_names)):
        unknown = next(
            (name for name in used_names if normalize_name(name) not in map(normalize_name, model_names)), used_names[0]
        )
        raise InputError(f"The class {unknown!r} is not one of the model's: {', '.join(model_names[:5])}, ...")
    if len(data.class_names) != class_count:
        raise InputError(
            f"The data has {len(data.class_names)} classes, such as {used_names[-1]!r}, and the model has "
            f"{class_count}, so the labels are ambiguous. Name the classes by index, from 0, or add the missing ones "
            "as empty directories."
        )
    return {name: index for index, name in enumerate(data.class_names)}
