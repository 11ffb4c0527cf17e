"""One forward and backward pass through a PyTorch ResNet-18, as an attack makes it, beside the same pass in plain
PyTorch. The peer's parameters are frozen, and it takes its images channels-first."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

import attacks
from attacks.losses import Loss
from attacks.oracle import Query
from benchmarks.timing import TIMING_COLUMNS, compare_with_peers
from benchmarks.torch_training import build_resnet18
from prefilter import random


def create_runners(module: torch.nn.Module, shape: tuple[int, ...]) -> dict[str, Callable[[], object]]:
    images, labels = np.random.default_rng(0).random(shape, np.float32), np.zeros(shape[0], np.int32)
    model, query, seed = attacks.Oracle(module, images), Query(images, labels, labels), random.create_seed(0)
    x, y = torch.tensor(images).permute(0, 3, 1, 2).contiguous().requires_grad_(), torch.tensor(labels).long()
    module.eval().requires_grad_(False)
    return {
        "ours": lambda: model.compute_exact_gradient(Loss(), query, seed),
        "PyTorch": lambda: torch.autograd.grad(torch.nn.functional.cross_entropy(module(x), y), x),
    }


def measure_rows() -> Iterator[list[str]]:
    yield ["Batch", *TIMING_COLUMNS]
    for shape in ((1, 32, 32, 3), (32, 32, 32, 3)):
        yield ["×".join(map(str, shape)), *compare_with_peers(create_runners(build_resnet18(), shape), 2, 3)]
