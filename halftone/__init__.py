"""Halftones as input filters: Floyd-Steinberg error diffusion, and an ordered dither that has a certificate."""

import prefilter  # noqa: F401 (it configures TensorFlow, so it must be imported first)
from halftone.certified_vote import OrderedDitherVote
from halftone.diffusion import Halftone, floyd_steinberg
from halftone.ordered import OrderedDither
from halftone.vote import Dithers, Vote

__all__ = ["Dithers", "Halftone", "OrderedDither", "OrderedDitherVote", "Vote", "floyd_steinberg"]
