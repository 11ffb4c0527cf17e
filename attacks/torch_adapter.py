"""Runs a PyTorch module, with its true gradient, inside either Keras backend."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from keras import ops

from attacks.outputs import select_output
from prefilter import backend
from prefilter.backend import Tensor


class _ActivationRecorder(torch.overrides.TorchFunctionMode):
    """Records the logits behind the last softmax or sigmoid, whose gradient vanishes when it saturates."""

    output: Any = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        if (
            name in ("softmax", "sigmoid")
            and args
            and result.ndim == 2
            and (name == "sigmoid") == (result.shape[1] == 1)
        ):
            self.output, self.logits = (
                result,
                torch.cat([torch.zeros_like(result), args[0]], 1) if name == "sigmoid" else args[0],
            )
        return result


class TorchClassifier:
    """Takes NHWC images. Each call puts `module` in eval mode, and restores every submodule's own mode."""

    def __init__(self, module: torch.nn.Module, output_key: str | int | None = None) -> None:
        self.module, self.output_key = module, output_key
        self._column_counts: dict[tuple[int, ...], int] = {}
        self._pending: tuple[np.ndarray, torch.Tensor, torch.Tensor] | None = None

    def __call__(self, images: Tensor) -> Tensor:
        images = ops.convert_to_tensor(images, "float32")
        shape, keeps_graph = tuple(images.shape[1:]), backend.is_differentiating()
        if shape not in self._column_counts:
            self._column_counts[shape] = self._run_forward(np.zeros((2, *shape), np.float32), False)[0].shape[1]

        @ops.custom_gradient
        def call(images: Tensor) -> tuple[Tensor, Callable[..., Tensor]]:
            template = ops.zeros((ops.shape(images)[0], self._column_counts[shape]))
            (outputs,) = backend.call_kernel(lambda array: self._run_forward(array, keeps_graph), [images], [template])
            return outputs, lambda upstream: backend.call_kernel(self._run_backward, [images, upstream], [images])[0]

        return call(images)

    def _run_forward(self, images: np.ndarray, keeps_graph: bool) -> list[np.ndarray]:
        parameter = next((p for p in self.module.parameters() if p.is_floating_point()), torch.zeros(0))
        inputs = torch.tensor(images).to(parameter).requires_grad_(keeps_graph)
        with self._use_eval_mode(), torch.set_grad_enabled(keeps_graph), _ActivationRecorder() as recorder:
            outputs = select_output(self.module(inputs.permute(0, 3, 1, 2).contiguous()), self.output_key)
        outputs = (recorder.logits if outputs is recorder.output else outputs).reshape(len(images), -1)
        self._pending = (images.copy(), inputs, outputs) if keeps_graph else None
        return [_to_array(outputs)]

    def _run_backward(self, images: np.ndarray, upstream: np.ndarray) -> list[np.ndarray]:
        if self._pending is None or not np.array_equal(self._pending[0], images):
            self._run_forward(images, keeps_graph=True)
        assert self._pending
        (_, inputs, outputs), self._pending = self._pending, None
        if not outputs.requires_grad:
            return [_to_array(torch.zeros_like(inputs))]
        return [
            _to_array(
                torch.autograd.grad(outputs, inputs, torch.tensor(upstream).to(outputs), materialize_grads=True)[0]
            )
        ]

    @contextlib.contextmanager
    def _use_eval_mode(self) -> Iterator[None]:
        modes, allows_tf32 = (
            [(module, module.training) for module in self.module.modules()],
            torch.backends.cudnn.allow_tf32,
        )
        self.module.eval()
        torch.backends.cudnn.allow_tf32 = False
        try:
            yield
        finally:
            torch.backends.cudnn.allow_tf32 = allows_tf32
            for module, is_training in modes:
                module.training = is_training

    def compute_hash(self) -> str:
        """Covers the module's structure, its state and, for what only its code determines, its output on noise."""
        digest = hashlib.sha256(f"{self.module} {self.output_key}".encode())
        for tensor in self.module.state_dict().values():
            digest.update(_to_array(tensor).tobytes() if isinstance(tensor, torch.Tensor) else b"")
        for shape in list(self._column_counts)[:1]:
            digest.update(
                self._run_forward(np.random.default_rng(0).random((2, *shape), np.float32), False)[0].tobytes()
            )
        return digest.hexdigest()


def _to_array(tensor: torch.Tensor) -> np.ndarray:
    """Copies into PyTorch's own aligned memory, which TensorFlow can take over."""
    return tensor.detach().to("cpu", torch.float32, memory_format=torch.contiguous_format, copy=True).numpy()
