"""ImageNet's 1,000 classes, in the order of a model's logits. TensorFlow Datasets ships both lists."""

import ast
import functools
import importlib.metadata
from collections.abc import Sequence
from pathlib import Path


def _read_package_file(name: str) -> str:
    """Does not import the package, which takes seconds."""
    distribution = importlib.metadata.distribution("tensorflow-datasets")
    return Path(str(distribution.locate_file(f"tensorflow_datasets/datasets/{name}"))).read_text(encoding="utf-8")


@functools.cache
def get_wordnet_ids() -> tuple[str, ...]:
    return tuple(_read_package_file("imagenet2012/labels.txt").split())


def get_display_names(class_names: Sequence[str]) -> tuple[str, ...]:
    """Replaces ImageNet's WordNet ids by words. Any other names are returned unchanged."""
    if len(class_names) != 1000 or class_names[0] != "n01440764" or tuple(class_names) != get_wordnet_ids():
        return tuple(class_names)
    lists = (
        node for node in ast.walk(ast.parse(_read_package_file("siscore/labels.py"))) if isinstance(node, ast.List)
    )
    synonyms = next(ast.literal_eval(node) for node in lists if len(node.elts) == 1000)
    return tuple(words.split(",")[0] for words in synonyms)
