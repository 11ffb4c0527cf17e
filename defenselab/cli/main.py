"""Parses a command's flags and runs it."""

import argparse
import contextlib
import importlib
import logging
import os
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import absl.flags
from tqdm import tqdm

from defenselab.cli.flags import Flags
from defenselab.config import MAX_IMAGE_PIXELS
from defenselab.options import Option
from defenselab.registries import import_module
from prefilter.errors import InputError

COMMANDS = ("train", "eval", "certify", "export", "filter", "reproduce")
_logger = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 for a failed threshold, 2 for invalid input, 3 for any other error and 130 on Ctrl-C."""
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name not in COMMANDS:
        print("Usage: defenselab COMMAND [--help]\n")
        for known in COMMANDS:
            print(f"  {known:11}{importlib.import_module(f'defenselab.cli.{known}').__doc__}")
        return 0 if name in ("--help", "-h") else 2
    command, flags = importlib.import_module(f"defenselab.cli.{name}"), Flags()
    try:
        _set_environment_defaults()
        flags.add(
            Option("plugin", str, None, "A module, or a .py file, that registers extensions. May be repeated."),
            repeated=True,
        )
        _import_plugins(arguments)
        command.define_flags(flags)
        if {"--help", "-h"} & set(arguments):
            print(f"{command.__doc__}\n\n{flags.format_help()}")
            return 0
        flags.parse(arguments)
        _configure_libraries(flags)
        if name != "filter" or flags.read_defense().requires_keras:
            _initialize_backend()
        else:
            _logger.info("Device: CPU, with numba")
        return command.run_command(flags)
    except (InputError, absl.flags.Error, argparse.ArgumentError, OSError) as error:
        print(f"error: {flags.to_flag_names(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes from what was last saved.", file=sys.stderr)
        return 130
    except Exception:  # Python's own exit code would be 1, that of a failed threshold.
        traceback.print_exc()
        return 3


def _import_plugins(arguments: list[str]) -> None:
    """Plugins add flags, so they are imported before the other flags are defined."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--plugin", action="append", default=[])
    for plugin in parser.parse_known_args(arguments)[0].plugin:
        import_module(plugin)


class _TqdmLoggingHandler(logging.Handler):
    def __init__(self, flags: Flags) -> None:
        super().__init__()
        self.flags = flags

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.flags.to_flag_names(self.format(record)), sys.stderr)


def _set_environment_defaults() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache / "defenselab" / "jax"))


def _configure_libraries(flags: Flags) -> None:
    from PIL import Image

    # Pillow warns at this size, and refuses an image of twice the size by its header.
    Image.MAX_IMAGE_PIXELS = int(os.environ.get("DEFENSELAB_MAX_IMAGE_PIXELS", MAX_IMAGE_PIXELS)) // 2
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    for package in ("defenselab", "attacks"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_TqdmLoggingHandler(flags)], False
        logger.setLevel(logging.INFO)


def _initialize_backend() -> None:
    with tempfile.TemporaryFile("w+", errors="replace") as startup_output:
        with _redirect_native_stderr(startup_output):
            from defenselab import hardware
            from prefilter import backend, random

            backend.has_accelerator()
            if "TF_CONFIG" not in os.environ:  # A cluster must be joined first.
                random.create_seed(0)  # The first operation starts the runtime.
        startup_output.seek(0)
        hardware.log_device(startup_output.read())
    for library in ("tensorflow", "absl", "jax", "huggingface_hub"):
        logging.getLogger(library).setLevel(logging.ERROR)


@contextlib.contextmanager
def _redirect_native_stderr(file: IO[str]) -> Iterator[None]:
    """TensorFlow's libraries write to descriptor 2 before they read any log level."""
    saved = os.dup(2)
    os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
