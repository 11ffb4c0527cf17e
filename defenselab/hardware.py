"""Reports the compute device, and the reason why an installed NVIDIA GPU is not in use."""

import ctypes
import importlib.metadata
import logging
import os
import shutil
import subprocess

from prefilter import backend

# Backend -> (a distribution that its CUDA extra installs, that extra).
_CUDA_EXTRAS = {"tensorflow": ("nvidia-cudnn-cu12", "cuda"), "jax": ("jax-cuda", "jax-cuda")}
_logger = logging.getLogger(__name__)


def log_device(startup_output: str = "") -> None:
    """Logs the device in use. `startup_output` is what the backend wrote to stderr while it initialized."""
    _logger.info("Device: %s, with %s", backend.get_device_name(), backend.NAME)
    if not backend.has_accelerator() and (gpu_name := find_nvidia_gpu()):
        _logger.warning("%s is present but not used: %s", gpu_name, explain_unused_gpu(startup_output))


def find_nvidia_gpu() -> str | None:
    """Returns the first GPU's name, the driver's error if it cannot list GPUs, or None without a driver."""
    if not shutil.which("nvidia-smi"):
        return None
    query = subprocess.run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], capture_output=True, text=True)
    first_line = (query.stdout + query.stderr).strip().partition("\n")[0]
    return f"An NVIDIA driver ({first_line})" if query.returncode else first_line


def explain_unused_gpu(startup_output: str) -> str:
    for variable, disabling_values in (("CUDA_VISIBLE_DEVICES", ("", "-1")), ("JAX_PLATFORMS", ("cpu",))):
        if os.environ.get(variable) in disabling_values and (backend.NAME == "jax" or "JAX" not in variable):
            return f"{variable}={os.environ[variable]!r} hides it."
    prefix, extra = _CUDA_EXTRAS[backend.NAME]
    if not any(package.name.replace("_", "-").startswith(prefix) for package in importlib.metadata.distributions()):
        return (
            f"the CUDA libraries for {backend.NAME} are not installed. In the checkout, run: pip install '.[{extra}]'"
        )
    errors = [line for line in startup_output.splitlines() if "cuda" in line.lower() or "gpu" in line.lower()]
    return f"{backend.NAME} could not initialize CUDA. {' '.join(errors[-3:]) or _get_driver_status()}"


def _get_driver_status() -> str:
    try:
        return f"cuInit returned {ctypes.CDLL('libcuda.so.1').cuInit(0)}. Set TF_CPP_MIN_LOG_LEVEL=0 for its log."
    except OSError as error:
        return str(error)
