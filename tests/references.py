"""The filters written straight from their definitions."""

import collections

import numpy as np


def bilateral(images, kernel_size, sigma_space, sigma_range):
    images = np.asarray(images, np.float64)
    space, color = (np.reshape(np.float64(s), (-1, 1, 1, 1)) for s in (sigma_space, sigma_range))
    radius, (height, width) = kernel_size // 2, images.shape[1:3]
    padded = np.pad(images, ((0, 0), (radius, radius), (radius, radius), (0, 0)), mode="reflect")
    weighted = total = 0
    for y, x in np.ndindex(kernel_size, kernel_size):
        neighbour = padded[:, y : y + height, x : x + width]
        distance = ((neighbour - images) ** 2).sum(-1, keepdims=True)
        reach = (y - radius) ** 2 + (x - radius) ** 2
        weight = np.exp(-reach / (2 * space**2) - distance / (2 * color**2))
        weighted, total = weighted + weight * neighbour, total + weight
    return weighted / total


def halftone(images):
    bits = np.zeros(images.shape, np.float32)
    count, height, width, channels = images.shape
    for n, c in np.ndindex(count, channels):
        plane = images[n, :, :, c].tolist()
        above = [0] * (width + 2)
        for i in range(height):
            errors = [0] * (width + 2)
            for j in range(width):
                pulled = 7 * errors[j] + 3 * above[j + 2] + 5 * above[j + 1] + above[j]
                value = int(plane[i][j] * 2**24) + (pulled >> 4)
                bits[n, i, j, c] = bit = value > 2**23
                errors[j + 1] = value - bit * 2**24
            above = errors
    return bits


def lattice(image, sigma_space, sigma_range):
    """Adams et al. 2010 for one image, in their own coordinates: on the plane where d + 1 numbers sum to zero."""
    height, width, channels = image.shape
    d, flat = channels + 2, np.float64(image).reshape(-1, channels)
    features = np.hstack([np.indices((height, width)).reshape(2, -1).T / sigma_space, flat / sigma_range])
    plane = np.triu(np.ones((d + 1, d))) - np.diag(np.arange(1.0, d + 2), -1)[: d + 1, :d]
    points = features @ (plane / np.linalg.norm(plane, axis=0)).T * (d + 1) * np.sqrt(2 / 3)
    points += np.linspace(1e-11, -1e-11, d + 1)  # The first row lies on faces: settle its ties as ours are.
    simplices, values = [], collections.defaultdict(float)
    for point, pixel in zip(points, flat, strict=True):
        origin = np.rint(point / (d + 1)).astype(int) * (d + 1)
        while origin.sum():
            excess = np.sign(origin.sum())
            origin[np.argmax(excess * (origin - point))] -= excess * (d + 1)
        rank = np.argsort(np.argsort(origin - point))
        corners = np.array([origin + k - (d + 1) * (rank > d - k) for k in range(d + 1)])
        weights = np.linalg.solve(np.vstack([(corners - origin).T[:d], np.ones(d + 1)]), [*(point - origin)[:d], 1])
        simplices.append(list(zip(map(tuple, corners), weights, strict=True)))
        for corner, weight in simplices[-1]:
            values[corner] += weight * np.append(pixel, 1)
    for axis in (d + 1) * np.eye(d + 1, dtype=int) - 1:
        values = {
            key: value / 2 + (values.get(tuple(key + axis), 0) + values.get(tuple(key - axis), 0)) / 4
            for key, value in values.items()
        }
    sums = np.array([sum(weight * values[corner] for corner, weight in simplex) for simplex in simplices])
    return (sums[:, :-1] / sums[:, -1:]).reshape(image.shape)
