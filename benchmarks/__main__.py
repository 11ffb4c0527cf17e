"""Measures sections of docs/performance.md again, and keeps the others: python -m benchmarks [SECTION...]

DEFENSELAB_DATA is a directory with cifar10.npz and ImageNet class directories in photos/. DEFENSELAB_RUNS is the work
directory of `defenselab reproduce --table=filters,bfnet4`, by default runs/reproduce.
The gpu section runs only by itself, and has its own --help.
"""

import importlib
import logging
import os
import re
import sys
from pathlib import Path

SECTIONS = (
    *("gpu", "filters", "lattice", "loaders", "pretrained", "commands", "exports"),
    *("training", "short_attacks", "attacks", "audit", "cross_check", "autoattack", "adapter", "certification"),
)
PAGE = Path(__file__).parent.parent / "docs" / "performance.md"


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["gpu"]:
        # PyTorch shares the GPU, so neither backend may reserve all of its memory.
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path("runs", "jax-cache")))
        logging.basicConfig(format="%(asctime)s %(message)s")
        logging.getLogger("defenselab").setLevel(logging.INFO)
        measure_section("gpu", arguments[1:], update_page="--smoke" not in arguments)
    elif set(arguments) <= set(SECTIONS[1:]):
        for name in arguments or SECTIONS[1:]:
            measure_section(name)
    else:
        sys.exit(f"{__doc__}\nSections: {', '.join(SECTIONS)}")


def measure_section(name: str, *arguments: object, update_page: bool = True) -> None:
    module, lines = importlib.import_module(f"benchmarks.{name}"), []
    for row in module.measure_rows(*arguments):
        lines.append(f"| {' | '.join(row)} |")
        print(lines[-1], flush=True)
    if not update_page:
        return
    lines.insert(1, "|---" * len(row) + "|")
    introduction, *bodies = re.split(r"^## ", PAGE.read_text(), flags=re.MULTILINE)
    sections = {body.split("\n")[0].lower().replace(" ", "_"): body for body in bodies}
    title = "GPU" if name == "gpu" else name.replace("_", " ").capitalize()
    sections[name] = "\n".join([title, "", str(module.__doc__).strip(), "", *lines])
    ordered = [f"## {sections[key].strip()}" for key in SECTIONS if key in sections]
    PAGE.write_text("\n\n".join([introduction.strip(), *ordered]) + "\n")


main(sys.argv[1:])
