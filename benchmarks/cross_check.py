"""ART against the audits behind BFNet's Table 4: MNIST at L∞ 0.3, on the same 1,000 test images. Its APGD-CE and
APGD-DLR take 100 steps on every image. Its Square takes 5,000 queries on the 50 images of least clean margin that both
they and the audit failed on. The last column counts the images that ART broke and the audit did not."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import defenselab
from benchmarks import inputs
from benchmarks.peers import AttackTarget

_RUNS = {"none": "mnist-none", "bilateral": "mnist-bfnet", "lattice": "mnist-bfnet-lattice"}


def measure_rows() -> Iterator[list[str]]:
    yield ["Filter", "The audit", "ART's APGD", "Broken by ART alone"]
    for title, run in _RUNS.items():
        (path,) = Path(inputs.get_run_path("audits")).glob(f"{run}-{'[0-9a-f]' * 8}/report.json")
        images = defenselab.Report.load(path).images
        target = AttackTarget(inputs.get_run_path(run), len(images["id"]))
        assert target.labels.tolist() == images["label"]
        audited = np.array([cause is None for cause in images["broken_by"]])
        is_robust = target.correct.copy()
        for loss in ("cross_entropy", "difference_logits_ratio"):
            is_robust &= target.is_correct(target.run_art(target.create_art_apgd(loss), is_robust))
        accuracy = is_robust.mean()
        is_robust &= target.is_correct(
            target.run_art(target.create_art_square(), _least_margin(target, is_robust & audited, 50))
        )
        yield [title, f"{audited.mean():.1%}", f"{accuracy:.1%}", str((audited & ~is_robust).sum())]


def _least_margin(target: AttackTarget, among: np.ndarray, count: int) -> np.ndarray:
    second, first = np.sort(target.model(target.images), axis=1).T[-2:]
    margins = np.where(among, first - second, np.inf)
    return among & (margins <= np.sort(margins)[count - 1])
