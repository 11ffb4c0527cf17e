"""The frozen options of training and evaluation. Flags are generated from them, and a run stores them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

from defenselab.options import option, validate_options
from defenselab.registries import DefenseSpec, create_defense
from prefilter.errors import InputError

TABLE_NAMES = ("filters", "vote", "halftone1", "features", "adaptive", *(f"bfnet{n}" for n in range(1, 10)))
MAX_IMAGE_PIXELS = 2**27
MAX_UNPACKED_BYTES = 16 * 2**30


def infer_dataset_family(image_shape: Sequence[int]) -> str:
    """Returns which of the papers' datasets supplies the defaults for this (height, width, channels)."""
    if tuple(image_shape) == (28, 28, 1):
        return "mnist"
    return "cifar" if max(image_shape[:2]) <= 128 else "imagenet"


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig:
    dataset: str | None = option(
        None, "A TensorFlow Datasets name, mnist_sample, an .npz file or a directory of images."
    )
    data_dir: str | None = option(None, "The data directory of TensorFlow Datasets.")
    label_file: str | None = option(
        None, "For a flat directory: each image's class. Default: the only such file in it."
    )

    def __post_init__(self) -> None:
        validate_options(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PreprocessingConfig:
    """What a model expects in place of RGB images in [0, 1], and which of its outputs to use."""

    input_range: tuple[float, ...] = option(
        (0.0, 1.0), "The model's values for black and white, such as -1,1 or 0,255."
    )
    mean: tuple[float, ...] = option(
        (0.0,), "Subtracted after scaling to `input_range`: one value, or one per channel."
    )
    std: tuple[float, ...] = option((1.0,), "The divisor after that.")
    channel_order: Literal["rgb", "bgr"] = option("rgb", "The model's channel order, which `mean` and `std` follow.")
    output_key: str | None = option(None, "The name or index of the class scores, for a model with several outputs.")

    def __post_init__(self) -> None:
        validate_options(self)
        if len(self.input_range) != 2 or not self.input_range[0] < self.input_range[1]:
            raise InputError(f"Expected `input_range` as LOW,HIGH, such as -1,1. Received {self.input_range}.")
        if not all(value > 0 for value in self.std):
            raise InputError(f"Expected `std` to be positive. Received {self.std}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(PreprocessingConfig):
    """How a stored model is used."""

    defense: DefenseSpec = dataclasses.field(default_factory=lambda: create_defense("none"))
    weights: str | None = option(
        None, "For a pretrained model: keras, for Keras' own weights, or the path of such a file."
    )
    image_size: int | None = option(
        None, "For a model that takes any size: the side of its images. Default: the data's.", 1
    )

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> "ModelConfig":
        """Collects the options among a function's `arguments`, which include its `defense_options`."""
        options = {name: value for name, value in arguments.items() if name in cls.__dataclass_fields__}
        options["defense"] = create_defense(options["defense"], **arguments["defense_options"])
        return cls(**options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(DataConfig):
    """None selects the default for the data and the model."""

    image_size: int | None = option(None, "The side that image files are resized to. Default: theirs, up to 64.", 1)
    limit: int | None = option(None, "Train on a seeded sample of this size. Default: all, or 1,000 for adaptive.", 1)
    model: str | None = option(
        None,
        "An architecture, or a Keras model as in eval. Default: mnist_cnn for 28x28 grayscale images, else resnet18; "
        "block_cnn for `defense=ordered_dither`; inception_v3 for `defense=adaptive`.",
    )
    weights: str | None = option(None, "For a pretrained model: its weights, as in eval.")
    defense: DefenseSpec = dataclasses.field(default_factory=lambda: create_defense("bilateral"))
    adv: str | None = option(None, "The training objective. Default: pgd; none for ordered_dither.")
    norm: str | None = None  # Set from `adv`, so that evaluating a run does not need the objective.
    eps: float | None = option(None, "The budget, such as 8/255. Default: the paper's.")
    sigma: float | None = option(None, "For `adv=gaussian`: the noise's standard deviation. Default: 0.25.", 1e-6)
    attack_steps: int | None = option(
        None, "Steps of the training attack. Default: by model. For adaptive, a maximum.", 1
    )
    step_size: float | None = option(None, "The size of those steps. Default: from their number and the budget.")
    ramp: float | None = option(
        None, "The fraction of training in which the budget grows. Default: 0.1; MNIST 0.4.", 0, 1
    )
    epochs: int | None = option(None, "Default: by model.", 1)
    steps_per_epoch: int | None = option(None, "Default: one pass over the data.", 1)
    batch_size: int | None = option(None, "Default: by model.", 1)
    optimizer: Literal["sgd", "adam"] | None = option(None, "Default: by model. sgd has Nesterov momentum.")
    learning_rate: float | None = option(
        None, "The peak of the one-cycle schedule. Default: by optimizer and batch size."
    )
    l2: float | None = option(None, "The L2 penalty on kernels. Default: by model.")
    augment: bool | None = option(None, "Random crops and horizontal flips. Default: on, except for MNIST.")
    max_shift: int | None = option(None, "The most pixels that a crop moves. Default: by model, or 1/8 of the side.")
    weight_average: float = option(0.0, "The decay of a moving average of the weights, such as 0.995.", 0, 0.99999)
    awp: float = option(0.0, "The size of adversarial weight perturbation, such as 0.005.", 0, 1)
    trades_beta: float = option(6.0, "The weight of the robustness term of TRADES.")
    freeze_backbone: bool = option(False, "Train only the last Dense layer of a model that you supply.")
    precision: Literal["auto", "float32", "bfloat16"] = option("auto", "auto is bfloat16 where that is faster.")
    seed: int = option(0, "Seeds the weights, the batches and the attacks.")

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "defense": self.defense.to_dict()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResolvedTrainConfig(TrainConfig):
    """A `TrainConfig` with its defaults filled in. An option that does not apply to the run stays None."""

    model: str
    adv: str
    norm: str
    attack_steps: int
    epochs: int
    steps_per_epoch: int
    batch_size: int
    learning_rate: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalConfig(ModelConfig, DataConfig):
    attacks: tuple[str, ...] | None = option(
        None, "Run only these attacks, and not the audit; none for clean accuracy."
    )
    extra_attacks: tuple[str, ...] = option((), "Run these attacks too, after the audit.")
    attacker: Literal["aware", "unaware"] = option(
        "aware", "unaware attacks the network without its filter, which does not measure robustness."
    )
    effort: Literal["quick", "standard", "thorough"] = option("standard", "The audit's query budget.")
    norm: Literal["linf", "l2", "l1", "ratio_linf", "ratio_l2"] | None = option(
        None, "Default: l1 for an ordered dither, else the run's own, or linf."
    )
    eps: tuple[float, ...] = option(
        (), "The budget, such as 8/255, or several. Default: the run's own, or the paper's."
    )
    limit: int = option(1000, "Use a seeded sample of this many test images; 0 for all.")
    batch_size: int | None = option(None, "Images per pass. Default: by image size and device.", 1)
    save_adversarial: bool = option(False, "Also write the adversarial examples to adversarial.npz.")
    seed: int = option(0, "Seeds the sample and the attacks.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SmoothingConfig:
    sigma: float | None = option(
        None, "Certify the model's Gaussian smoothing, with noise of this standard deviation. Default: the run's.", 1e-6
    )
    samples: int = option(10_000, "Noisy copies per image that bound the probability of its class.", 1, 2**30)
    selection_samples: int = option(100, "Other noisy copies that select that class first.", 1, 2**30)
    alpha: float = option(0.001, "The probability that an image's certificate is wrong.", 1e-12, 0.5)
    batch_size: int | None = option(None, "Images per pass. Default: by image size and device.", 1)
    seed: int = option(0, "Seeds the sample and the noise.")

    def __post_init__(self) -> None:
        validate_options(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CertifyConfig(ModelConfig, DataConfig, SmoothingConfig):
    limit: int = option(1000, "Use a seeded sample of this many test images; 0 for all.")
