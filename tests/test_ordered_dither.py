"""The ordered dither against its definition, and its certificate against exhaustive enumeration."""

import itertools

import keras
import numpy as np
import pytest
from keras import layers, ops
from reference_models import create_random_images, predict_classes

import attacks
import defenselab
import halftone
from defenselab.registries import create_defense
from halftone.ordered import SUBLEVELS
from prefilter import backend

pytestmark = pytest.mark.both_backends


def build_voting_model(image_shape, seed=0, class_count=3, takes_blocks=True, **options):
    defense, rng = create_defense("ordered_dither", **options), np.random.default_rng(seed)
    shape = defense.get_network_shape(image_shape) if takes_blocks else image_shape
    body = [layers.Rescaling(8.0, -4.0), layers.Flatten(), layers.Dense(8, "tanh"), layers.Dense(class_count)]
    network = keras.Sequential([keras.Input(shape), *body])
    network.set_weights([rng.normal(size=weight.shape) for weight in network.get_weights()])
    return defense.apply(network, image_shape)


def dither_every_shift(levels, dither):
    """The definition, one block at a time, for one 8-bit image."""
    size, period = dither.block_size, dither.period
    shifts, group_size = np.arange(period), -(-period // 32)
    outputs = np.zeros((period, -(-levels.shape[0] // size), -(-levels.shape[1] // size), levels.shape[2]))
    for row, column, channel in np.ndindex(outputs.shape[1:]):
        block = levels[row * size :, column * size :, channel][:size, :size].astype(int)
        offset = int(period * ((0.7548776662 * row + 0.5698402910 * column + channel / 3) % 1))
        low = (block.sum() + offset + shifts) // period * period - offset
        low -= shifts // group_size * group_size + group_size // 2
        bounds = np.clip([low, low + period - 1], 0, 255 * block.size)
        outputs[:, row, column, channel] = bounds.mean(axis=0) / (255 * block.size)
    return outputs.astype(np.float32)


@pytest.mark.parametrize(
    "shape, block_size, max_radius, takes_blocks",
    [((4, 4, 3), 2, 3, True), ((5, 7, 1), 3, 0.7, False), ((6, 6, 3), 1, 0.1, True), ((17, 16, 1), 16, 64, True)],
)
def test_the_pieces_give_the_votes_of_one_pass_per_shift(shape, block_size, max_radius, takes_blocks):
    model = build_voting_model(shape, takes_blocks=takes_blocks, block_size=block_size, max_radius=max_radius)
    vote, images = model.layers[0], create_random_images(3, shape)
    images[0] = 1
    expected = []
    for image in images:
        dithers = dither_every_shift(np.rint(255 * image), vote.dither)
        expected.append(np.bincount(np.argmax(vote.classify_blocks(dithers), axis=1), minlength=3))
        np.testing.assert_allclose(vote.dither(image[None])[0, ::block_size, ::block_size], dithers[0], atol=1e-6)
    np.testing.assert_array_equal(vote.count_votes(ops.convert_to_tensor(images)), SUBLEVELS * np.array(expected))
    _, runner_up, top = np.sort(expected).T
    radii = defenselab.certify(model, images, np.argmax(expected, axis=1)).radii
    np.testing.assert_array_equal(radii, np.maximum((top - runner_up - 1) // 2, 0) / 255)


@pytest.mark.parametrize("offsets, block_size", [("r2", 1), ("random", 1), ("random", 2)])
def test_no_prediction_changes_inside_a_radius_and_some_change_just_outside(offsets, block_size):
    """Every image of three pixels, each within a range of 24 levels, against every other."""
    grid = np.array(list(itertools.product(range(24), repeat=3)))
    excesses = []
    for seed in range(3):
        model = build_voting_model((1, 3, 1), seed, max_radius=9 / 255, block_size=block_size, offsets=offsets)
        vote = model.layers[0]
        # The first layer is rescaled, so that class boundaries cross this range of levels.
        vote.network.layers[0].scale, vote.network.layers[0].offset = 30.0, -15.0
        images = (grid + 116).astype(np.uint8).reshape(-1, 1, 3, 1)
        votes = backend.compile(vote.count_votes)(images / np.float32(255))
        classes, radii = np.argmax(votes, axis=1), np.asarray(vote.compute_radii(votes))
        for index in np.random.default_rng(seed).choice(len(grid), 600, replace=False):
            distances = np.abs(grid - grid[index]).sum(axis=1)[classes != classes[index]]
            excesses += [distances.min() - radii[index]] if len(distances) and radii[index] else []
    assert min(excesses) == 1  # A radius that was larger by one level would be broken.


def test_the_radius_holds_between_levels():
    """Rounding to 8 bits would let 0.51 of a level count as a whole one."""
    vote = build_voting_model((4, 4, 3), block_size=1, max_radius=0.5).layers[0]
    images, rng = create_random_images(40, (4, 4, 3)), np.random.default_rng(0)
    perturbed = np.clip(
        images + rng.choice([-0.51, 0.51], images.shape) / 255 * (rng.random(images.shape) < 0.05), 0, 1
    )
    before, after = (np.asarray(vote.count_votes(ops.convert_to_tensor(x, "float32"))) for x in (images, perturbed))
    moved, norms = np.abs(after - before).sum(axis=1) / 2 / SUBLEVELS, 255 * np.abs(perturbed - images).sum((1, 2, 3))
    assert moved.max() > 0.5 and (moved <= norms + 1e-3).all()


def test_scores_are_vote_fractions_and_survive_saving(tmp_path):
    model, images = build_voting_model((4, 4, 3), block_size=2, max_radius=2), create_random_images(5, (4, 4, 3))
    votes = np.asarray(model.layers[0].count_votes(ops.convert_to_tensor(images))) / SUBLEVELS
    model.save(tmp_path / "model.keras")
    probabilities = ops.softmax(defenselab.load_model(tmp_path / "model.keras")(images))
    np.testing.assert_allclose(probabilities, votes / 1020, atol=1e-4)
    np.testing.assert_array_equal(model(images[2:3]), np.asarray(model(images))[2:3])


def test_attacks_break_only_images_that_are_not_certified():
    model, images = build_voting_model((4, 4, 3), block_size=2, max_radius=1), create_random_images(24, (4, 4, 3))
    labels, threat = predict_classes(model, images), attacks.L1(0.5)
    is_certified = defenselab.certify(model, images, labels).radii >= threat.eps
    for attack in (attacks.APGD(threat, 20), attacks.Square(threat, 100)):
        is_broken = attack(model, images, labels).broken
        assert is_broken.any() and is_certified.any() and not (is_broken & is_certified).any()


def test_the_accelerator_path_gives_the_same_radii(monkeypatch):
    images = create_random_images(5, (4, 4, 3))
    model = build_voting_model((4, 4, 3), block_size=2, max_radius=1)
    labels = predict_classes(model, images)
    expected = defenselab.certify(model, images, labels).radii
    monkeypatch.setattr(backend, "has_accelerator", lambda: True)
    model = build_voting_model((4, 4, 3), block_size=2, max_radius=1)
    np.testing.assert_array_equal(defenselab.certify(model, images, labels).radii, expected)
    assert attacks.FGSM(attacks.Linf(0.3))(model, images, labels).success.any()


@pytest.mark.parametrize("options", [{"max_radius": 0}, {"max_radius": 65}, {"block_size": 17}, {"offsets": "blue"}])
def test_options_past_their_limits_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        halftone.OrderedDither(**options)
