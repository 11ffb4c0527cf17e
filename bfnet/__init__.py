"""The bilateral filter that turns a classifier into a BFNet."""

import prefilter  # noqa: F401 (it configures TensorFlow, so it must be imported first)
from bfnet.adaptive import AdaptiveFilter
from bfnet.bilateral import bilateral_filter
from bfnet.layer import BilateralFilter

__all__ = ["AdaptiveFilter", "BilateralFilter", "bilateral_filter"]
