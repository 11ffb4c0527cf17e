"""The peer of the GPU benchmark: PGD training of ResNet-18 in PyTorch, in bfloat16 and channels-last."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from defenselab.config import ResolvedTrainConfig


def _build_convolution(input_width: int, output_width: int, kernel_size: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(input_width, output_width, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(output_width))


class _ResidualBlock(nn.Module):
    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        stride = width // input_width
        first = _build_convolution(input_width, width, stride=stride)
        self.branch = nn.Sequential(first, nn.ReLU(inplace=True), _build_convolution(width, width))
        self.shortcut = nn.Identity() if stride == 1 else _build_convolution(input_width, width, 1, stride)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.relu_(self.branch(features) + self.shortcut(features))


def build_resnet18(class_count: int = 10) -> nn.Module:
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], class_count))
    return nn.Sequential(
        _build_convolution(3, 64), nn.ReLU(inplace=True), *map(_ResidualBlock, widths, widths[1:]), *head
    )


class TorchTrainer:
    """Keeps the data on the device and never waits for it inside an epoch, like our own loop."""

    def __init__(self, config: ResolvedTrainConfig, images: np.ndarray, labels: np.ndarray) -> None:
        torch.backends.cudnn.benchmark = True
        self.config, self.device = config, "cuda" if torch.cuda.is_available() else "cpu"
        self.model = build_resnet18().to(self.device, memory_format=torch.channels_last)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.05, 0.9, weight_decay=5e-4, nesterov=True)
        self.padded_images = functional.pad(torch.tensor(images, device=self.device), (0, 0, 4, 4, 4, 4))
        self.labels = torch.tensor(labels, dtype=torch.int64, device=self.device)

    def run_epoch(self) -> float:
        """Returns the last loss, which waits for the device."""
        order = torch.randperm(len(self.labels), device=self.device)
        for indices in order.split(self.config.batch_size)[: self.config.steps_per_epoch]:
            labels = self.labels[indices]
            adversarial_images = self._run_pgd(self._crop_and_flip(indices), labels)
            self.model.train().requires_grad_(True)
            self.optimizer.zero_grad()
            loss = self._compute_loss(adversarial_images, labels)
            loss.backward()
            self.optimizer.step()
        return loss.item()

    def _crop_and_flip(self, indices: torch.Tensor) -> torch.Tensor:
        corners = torch.randint(9, (2, len(indices), 1), device=self.device)
        rows, columns = corners + torch.arange(self.padded_images.shape[1] - 8, device=self.device)
        columns = torch.where(torch.rand(len(indices), 1, device=self.device) < 0.5, columns, columns.flip(1))
        return self.padded_images[indices[:, None, None], rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2) / 255

    def _compute_loss(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self.device, torch.bfloat16, enabled=self.device == "cuda"):
            return functional.cross_entropy(self.model(images), labels)

    def _run_pgd(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        self.model.eval().requires_grad_(False)
        eps = self.config.eps or 0.0
        low, high = (images - eps).clamp_(min=0), (images + eps).clamp_(max=1)
        current = (images + torch.empty_like(images).uniform_(-eps, eps)).clamp_(0, 1)
        for _ in range(self.config.attack_steps):
            (gradient,) = torch.autograd.grad(self._compute_loss(current.requires_grad_(), labels), current)
            current = torch.clamp(current.detach().add(gradient.sign(), alpha=self.config.step_size), low, high)
        return current
