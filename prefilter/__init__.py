"""What the filters and attacks depend on: the pixel contract, the backend abstraction and the base layer."""

import os
import platform

import wrapt

from prefilter.saved_layers import register_lazy_layers

# By default TensorFlow uses oneDNN only on CPUs with AVX-512 VNNI. Without it, a gradient takes up to twice as long.
if platform.machine() in ("x86_64", "AMD64"):
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

# Runs as soon as Keras has been imported, which `--help` and `defenselab filter` never do.
wrapt.register_post_import_hook(register_lazy_layers, "keras")
