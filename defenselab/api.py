"""`defenselab.train`."""

import dataclasses
import functools
import inspect
import os
import tempfile
import types
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import keras

from defenselab.adaptive.run import train_adaptive_filter
from defenselab.config import ModelConfig, TrainConfig, infer_dataset_family
from defenselab.data import arrays, sources
from defenselab.data.split import Split
from defenselab.defenses.preprocessor import find_preprocessor, find_vote
from defenselab.models import external, finetuning
from defenselab.models.loading import LoadedModel, load_model, load_source
from defenselab.registries import ARCHITECTURES, Architecture, DefenseSpec, create_defense
from defenselab.storage.hashes import hash_model
from defenselab.training import distribution, loop
from prefilter.errors import InputError

PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """
    Attributes:
        model: The best epoch's model, with its defense. None on a worker other than the chief.
        history: Each epoch's metrics.
        run_dir: The run directory, if one was kept.
        cross_validation: For `defense="adaptive"`, the content of `adaptive.json`.
    """

    model: keras.Model
    history: list[dict[str, Any]]
    run_dir: Path | None
    cross_validation: dict[str, Any] | None = None


def train(
    model: PathLike | keras.Model | Callable[[tuple[int, ...], int], keras.Model] | None,
    dataset: PathLike | tuple[Any, Any] | Iterable[Any],
    *,
    defense: str | DefenseSpec | None = None,
    adv: str | None = None,
    run_dir: PathLike | None = None,
    data_dir: PathLike | None = None,
    label_file: PathLike | None = None,
    image_size: int | None = None,
    limit: int | None = None,
    weights: str | None = None,
    eps: float | None = None,
    sigma: float | None = None,
    attack_steps: int | None = None,
    step_size: float | None = None,
    ramp: float | None = None,
    epochs: int | None = None,
    steps_per_epoch: int | None = None,
    batch_size: int | None = None,
    optimizer: str | None = None,
    learning_rate: float | None = None,
    l2: float | None = None,
    augment: bool | None = None,
    max_shift: int | None = None,
    weight_average: float = 0.0,
    awp: float = 0.0,
    trades_beta: float = 6.0,
    freeze_backbone: bool = False,
    precision: str = "auto",
    seed: int = 0,
    distribute: bool = False,
    input_range: tuple[float, float] = (0.0, 1.0),
    mean: Sequence[float] | float = (0.0,),
    std: Sequence[float] | float = (1.0,),
    channel_order: str = "rgb",
    output_key: str | int | None = None,
    **defense_options: Any,
) -> TrainResult:
    """Trains a classifier behind a defense. An option that is None takes the default for the data and the model.

    Args:
        model: A registered architecture, a function from `(image_shape, class_count)` to a Keras model, or a Keras
            model in any form that `load_model` accepts. That is copied, with a new head if the class count differs.
        dataset: `(images, labels)`, an iterable of such batches, a TensorFlow Datasets name, a file or a directory.
        defense: A registered defense. The default is "bilateral", but a run or a filtered model keeps its own.
        adv: A registered training objective. The default is "pgd", or "none" for the ordered dither.
        run_dir: Where to store the run. The same call resumes it. With None, nothing is stored.
        data_dir: The data directory of TensorFlow Datasets.
        label_file: The label file of a flat directory.
        image_size: The side that image files are resized to.
        limit: Train on a seeded sample of this many images.
        weights: For a pretrained model, as in `load_model`.
        eps: The attack's budget, on the [0, 1] scale.
        sigma: For `adv="gaussian"`, the standard deviation of the noise.
        attack_steps: The attack's number of steps.
        step_size: Their size.
        ramp: The fraction of training in which the budget grows from zero.
        epochs: The number of epochs.
        steps_per_epoch: The default is one pass over the data.
        batch_size: The batch size, over all replicas.
        optimizer: "sgd" or "adam".
        learning_rate: The peak of the one-cycle schedule.
        l2: The L2 penalty on kernels.
        augment: Whether to apply random crops and horizontal flips.
        max_shift: The most pixels that a crop moves an image by.
        weight_average: The decay of a moving average of the weights, or 0 for none.
        awp: The size of adversarial weight perturbation, or 0 for none.
        trades_beta: The weight of the robustness term of TRADES.
        freeze_backbone: Whether to train only the last Dense layer.
        precision: "float32", "bfloat16" or "auto", for a built-in architecture.
        seed: Seeds the weights, the batches and the attacks.
        distribute: Whether to shard each batch over this machine's GPUs.
        input_range: As in `load_model`.
        mean: As in `load_model`.
        std: As in `load_model`.
        channel_order: As in `load_model`.
        output_key: As in `load_model`.
        **defense_options: The options of `defense`, such as `kernel_size=7`.
    """
    arguments = dict(locals())
    strategy = distribution.create_strategy(distribute)
    options = {key: arguments.get(key) for key in TrainConfig.__dataclass_fields__}
    data = None if isinstance(dataset, str | os.PathLike) else _read_arrays(dataset)
    model_config = ModelConfig.from_arguments(arguments | {"defense": "none", "defense_options": {}})
    is_adaptive = getattr(defense, "name", defense) == "adaptive"
    options["model"], architecture, initial = _resolve_model(
        "inception_v3" if is_adaptive and not model else model, model_config
    )
    if initial and defense is None and (vote := find_vote(initial.model)):
        defense = create_defense("ordered_dither", **{key: getattr(vote.dither, key) for key in vote.dither.settings})
    keeps_defense = initial and defense is None and (initial.config or find_preprocessor(initial.model))
    options["defense"] = create_defense(defense or ("none" if keeps_defense else "bilateral"), **defense_options)
    config = sources.resolve_paths(TrainConfig(**options | {"dataset": dataset if data is None else None}))  # type: ignore[arg-type]
    if initial and not is_adaptive:
        network = initial.model if keeps_defense else finetuning.remove_defense(initial.model)
        architecture = Architecture(
            functools.partial(finetuning.copy_model, network, freeze_backbone), _get_defaults(initial, config), True
        )
        config = dataclasses.replace(
            config, model=f"{Path(config.model or '').name} {str(hash_model(initial.model))[:16]}"
        )
    elif not initial and (is_adaptive or freeze_backbone or model_config != ModelConfig(image_size=image_size)):
        raise InputError("`defense=adaptive`, `freeze_backbone`, `weights` and preprocessing need an existing `model`.")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(run_dir or temporary_directory).expanduser()
        if not is_adaptive:
            history = loop.run_training(config, directory, strategy, data, architecture, initial)
            cross_validation = None
        elif strategy.replica_count > 1:
            raise InputError("The adaptive filter trains on one device.")
        else:
            history, cross_validation = [], train_adaptive_filter(config, directory, data, initial)
        trained = load_model(directory) if strategy.is_chief else None
    return TrainResult(trained, history, directory if run_dir else None, cross_validation)


def _read_arrays(dataset: Any) -> Split:
    is_pair = (
        isinstance(dataset, tuple | list) and len(dataset) == 2 and not isinstance(dataset[0], tuple | list | dict)
    )
    return arrays.create_split(*dataset) if is_pair else arrays.concatenate_batches(dataset)


def _resolve_model(model: Any, config: ModelConfig) -> tuple[str | None, Architecture | None, LoadedModel | None]:
    """Returns a name to store, with an architecture for a function that builds models, or else an existing model."""
    if model is None or (isinstance(model, str) and model in ARCHITECTURES):
        return model, None, None
    value = external.resolve_function_reference(model) if external.is_function_reference(model) else model
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else getattr(model, "__name__", "model")
    if isinstance(value, types.FunctionType | functools.partial) and len(inspect.signature(value).parameters) >= 2:
        return f"function {name}", Architecture(lambda *args: value(*args[:2]), {}), None
    loaded = load_source(value, config)
    if not isinstance(loaded.model, keras.Model):
        raise InputError(f"Only a Keras model can be trained. Received {loaded.name}.")
    return name, None, loaded.apply_config(config)


def _get_defaults(initial: LoadedModel, config: TrainConfig) -> dict[str, Any]:
    """A model that is known to be trained gets a lower learning rate, and large images get small batches."""
    is_trained = (
        bool(initial.class_names or initial.config) and not config.freeze_backbone and config.optimizer != "sgd"
    )
    is_large = initial.transform is not None and infer_dataset_family(initial.transform.shape) == "imagenet"
    return ({"learning_rate": 1e-4} if is_trained else {}) | ({"batch_size": 16} if is_large else {})
