"""The robust accuracy and the time of the standard audit, of our AutoAttack and of the reference (`pyautoattack` on
PyTorch), on the first AUTOATTACK_IMAGES test images (default 500). The models are the unfiltered `cifar_cnn` at
L∞ 8/255 and, if DEFENSELAB_MNIST_MODEL names one, an MNIST model at L∞ 0.3. The reference gets the same network in
PyTorch."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import torch
from pyautoattack import AutoAttack
from torch import nn

import attacks
import defenselab
from benchmarks import inputs
from benchmarks.timing import time_call
from defenselab.data.arrays import read_npz
from defenselab.report import text
from prefilter import backend, pixels

_logger = logging.getLogger(__name__)


class _KerasLayout(nn.Module):
    """Flattens or permutes a channels-first tensor as Keras does its channels-last one."""

    def __init__(self, dims: tuple[int, ...] | None = None) -> None:
        super().__init__()
        self.dims = dims

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        features = features.permute(0, 2, 3, 1)
        return features.permute(0, *self.dims).permute(0, 3, 1, 2) if self.dims else features.flatten(1)


def _convert_layer(layer: keras.Layer) -> list[nn.Module]:
    weights, name = [torch.tensor(array) for array in layer.get_weights()], type(layer).__name__
    if name == "Conv2D":
        module = nn.Conv2d(*weights[0].shape[2:], layer.kernel_size, layer.strides, layer.padding, bias=layer.use_bias)
        weights[0] = weights[0].permute(3, 2, 0, 1)
    elif name == "Dense":
        module, weights[0] = nn.Linear(*weights[0].shape), weights[0].T
    elif name == "BatchNormalization":
        module = nn.BatchNorm2d(len(weights[0]), layer.epsilon)
    elif name == "Rescaling":
        module, weights = nn.BatchNorm2d(3, 1e-12), [torch.full((3,), float(x)) for x in (layer.scale, layer.offset)]
    elif name in ("Flatten", "Permute"):
        module = _KerasLayout(getattr(layer, "dims", None))
    else:
        module = {"MaxPooling2D": nn.MaxPool2d(2), "ReLU": nn.ReLU()}.get(name, nn.Identity())
    module.load_state_dict(dict(zip(module.state_dict(), weights, strict=False)), strict=False)
    return [module, *[nn.ReLU()] * (getattr(layer, "activation", None) is keras.activations.relu)]


def _measure_row(name: str, path: str, dataset: str, eps: float, port_count: int) -> list[str]:
    model, data = defenselab.load_model(path), read_npz(inputs.get_data_path(dataset), "test")[0]
    count, threat = int(os.environ.get("AUTOATTACK_IMAGES", 500)), attacks.Linf(eps)
    images, labels = pixels.to_float_images(data.read(slice(count))), data.labels[:count]
    peer = (
        nn.Sequential(*(module for layer in model.layers for module in _convert_layer(layer)))
        .eval()
        .requires_grad_(False)
    )
    x, y = torch.tensor(images).permute(0, 3, 1, 2).contiguous(), torch.tensor(labels).long()
    np.testing.assert_allclose(peer(x), model(images), atol=5e-2 if backend.has_accelerator() else 1e-3)
    device = "cuda" if backend.has_accelerator() else "cpu"
    peer, x, y = peer.to(device), x.to(device), y.to(device)

    def run_reference() -> np.ndarray:
        attack = AutoAttack(peer, norm="Linf", eps=eps, seed=0, version="standard", device=device)
        return (peer(attack.run_standard_evaluation(x, y)[0].to(device)).argmax(1) == y).cpu().numpy()

    def run_audit(size: int, **options: Any) -> np.ndarray:
        report = defenselab.audit(model, images[:size], labels[:size], threat, **options)
        _logger.info("%s", text.format_summary(report))
        _logger.info("Seconds: %s", {row.name: row.seconds for row in report.attacks})
        return np.array([cause is None for cause in report.images["broken_by"]])

    (our_seconds, ours), (peer_seconds, reference) = time_call(lambda: run_audit(count)), time_call(run_reference)
    _logger.info("Reference: %.1f%% in %.0f s, against %.0f s", 100 * reference.mean(), peer_seconds, our_seconds)
    port = run_audit(min(count, port_count), attacks=["autoattack"])
    return [
        name,
        f"{ours.mean():.1%}, {our_seconds:.0f} s",
        f"{reference.mean():.1%}, {peer_seconds:.0f} s",
        f"{peer_seconds / our_seconds:.1f}x",
        f"{(reference & ~ours).sum()}; {(ours & ~reference).sum()}",
        f"{port.mean():.1%}; {reference[: len(port)].mean():.1%}, on {len(port)}",
    ]


def measure_rows() -> Iterator[list[str]]:
    logging.basicConfig(format="%(message)s")
    _logger.setLevel(logging.INFO)
    yield ["Model", "Standard audit", "Reference", "Ratio", "Broken only by each", "Our AutoAttack; the reference"]
    yield _measure_row("`cifar_cnn`", inputs.get_run_path("cifar10-cifar_cnn-none-pgd"), "cifar10.npz", 8 / 255, 500)
    if path := os.environ.get("DEFENSELAB_MNIST_MODEL"):
        yield _measure_row(f"`{Path(path).stem}`", path, "mnist.npz", 0.3, 250)
