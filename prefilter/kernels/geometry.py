"""The permutohedral lattice of Adams, Baek and Davis, "Fast High-Dimensional Filtering" (2010).

A pixel is a point in position and color. Its value is splatted onto the corners of its simplex,
blurred along each of the lattice's axes, and sliced back out.

In the right basis the lattice is the integer grid, and each unit cube is cut into simplices by the
order of a point's fractional parts. The blur's axes are then the grid's own and its main diagonal.
The kernel and the `keras.ops` implementation both use these constants.
"""

import functools
from typing import NamedTuple

import numpy as np

# Only corners that some pixel touches exist, so the output jumps a little when a pixel enters a new
# simplex. Coordinates are therefore fixed-point numbers: every device picks the same simplex.
BITS = 16
ONE = 1 << BITS
# A sigma is raised to this fraction of its feature's range, so that a coordinate fits 32 bits.
MIN_RELATIVE_SIGMA = 1 / 8192


class Geometry(NamedTuple):
    """A pixel's features are its row, its column and its channels.

    Attributes:
        units: A feature times its unit, over its sigma, is in fixed-point lattice units.
        sigma_of: For each feature, 0 for σs or 1 for σr.
        basis: The integer matrix from those scaled features to grid coordinates.
        strides: A grid point's key is the sum of its coordinates times these, modulo 2**64. The
            last is the main diagonal's. Two of a million points collide once in 10**7 images.
    """

    units: np.ndarray
    sigma_of: np.ndarray
    basis: np.ndarray
    strides: np.ndarray


@functools.cache
def get_geometry(channels: int) -> Geometry:
    size = channels + 2
    order = np.arange(size)
    basis = np.triu(np.ones((size, size), np.int32))
    basis[order[1:], order[:-1]] = -order[1:]
    basis[:, -1] += size
    units = ONE * np.sqrt(2 / 3 / ((order + 1) * (order + 2)))
    strides = np.random.SeedSequence(size).generate_state(size, np.uint64).view(np.int64)
    return Geometry(units.astype(np.float32), (order >= 2).astype(np.int32), basis, np.append(strides, strides.sum()))


def get_min_sigmas(height: int, width: int) -> np.ndarray:
    return np.array([max(height, width) * MIN_RELATIVE_SIGMA, MIN_RELATIVE_SIGMA], np.float32)
