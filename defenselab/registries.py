"""The registries of defenses, attacks, architectures and training objectives. Nothing here imports Keras."""

import dataclasses
import functools
import importlib.metadata
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar

from defenselab.options import get_options, validate_options
from prefilter.errors import InputError
from prefilter.registry import Registry

if TYPE_CHECKING:
    import keras

ENTRY_POINT_GROUP = "defenselab.plugins"
T = TypeVar("T", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class DefenseSpec:
    """The base class of a defense. Each field of a subclass is an option, a flag and an entry in `run.json`."""

    name: ClassVar[str]
    # Whether `build_array_filter` imports Keras.
    requires_keras: ClassVar[bool] = True
    # What `train` uses for `adv` and `model` if they are not given. None selects an architecture by the images.
    default_objective: ClassVar[str] = "pgd"
    default_architecture: ClassVar[str | None] = None

    def __post_init__(self) -> None:
        validate_options(self)

    def resolve_defaults(self, image_shape: Sequence[int]) -> Self:
        """Returns the defense with any defaults that depend on `image_shape`, (height, width, channels), filled in."""
        return self

    def get_network_shape(self, image_shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the input shape of a new network behind this defense, for images of `image_shape`."""
        return tuple(image_shape)

    def build_layer(self, image_shape: Sequence[int]) -> "keras.Layer":
        """Returns a layer that maps images of `image_shape` to images of the same shape."""
        raise InputError(f"`defense={self.name}` does not produce one filtered image.")

    def apply(self, network: "keras.Model", image_shape: Sequence[int]) -> "keras.Model":
        """Returns `network` behind this defense, for inputs of `image_shape`."""
        import keras

        return keras.Sequential([keras.Input(tuple(image_shape)), self.build_layer(image_shape), network])

    def build_array_filter(self, image_shape: Sequence[int]) -> Callable[[Any], Any]:
        """Returns a function that filters a NumPy batch of one image of `image_shape`."""
        return self.build_layer(image_shape)

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, **dataclasses.asdict(self)}


class AttackPreset(NamedTuple):
    """`build` takes a `presets.AttackContext`. `kind` is the attack's category in a report."""

    kind: str
    build: Callable[[Any], Any]


class Architecture(NamedTuple):
    """`build` takes an image shape, a class count and a `networks.LayerFactory`. `defaults` are training options.

    One that `has_fixed_shape` copies an existing model, so a defense cannot choose its input shape.
    """

    build: Callable[..., Any]
    defaults: Mapping[str, Any]
    has_fixed_shape: bool = False


_entry_points_loaded = False


def _load_entry_points() -> None:
    global _entry_points_loaded
    if not _entry_points_loaded:
        _entry_points_loaded = True  # Set first, because a plugin may read a registry while it is imported.
        for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
            entry_point.load()


_create_registry = functools.partial(Registry, load_plugins=_load_entry_points)

DEFENSES: Registry[type[DefenseSpec]] = _create_registry(
    "defense",
    {
        "defenselab.defenses.bilateral": ["bilateral", "adaptive"],
        "defenselab.defenses.halftone": ["halftone", "halftone_vote"],
        "defenselab.defenses.ordered_dither": ["ordered_dither"],
        "defenselab.defenses.baselines": ["gaussian", "mean", "nonlocal", "bit_depth", "jpeg", "none"],
    },
)
ATTACKS: Registry[AttackPreset] = _create_registry(
    "attacks",
    {
        "defenselab.evaluation.presets": [
            *("fgsm", "pgd", "pgd_cw", "mim", "mult_linf", "mult_l2", "apgd", "apgd_dlr", "apgd_targeted", "eot"),
            *(
                "restarts",
                "bpda",
                "transfer",
                "square",
                "random_search",
                "boundary_search",
                "fab",
                "autoattack",
                "deepfool",
                "cw",
                "lbfgs",
            ),
        ]
    },
)
ARCHITECTURES: Registry[Architecture] = _create_registry(
    "model", {"defenselab.models.networks": ["mnist_cnn", "cifar_cnn", "resnet18", "block_cnn"]}
)
OBJECTIVES: Registry[Any] = _create_registry(
    "adv",
    {
        "defenselab.training.objectives": [
            "none",
            "fgsm",
            "pgd",
            "pgd_l2",
            "pgd_l1",
            "pgd_cw",
            "mult_linf",
            "mult_l2",
            "fast",
            "trades",
            "gaussian",
        ]
    },
)


def _create_decorator(registry: Registry[Any], name: str, create_entry: Callable[[Any], Any]) -> Callable[[T], T]:
    def register(definition: T) -> T:
        registry.add(name, create_entry(definition), definition.__module__)
        return definition

    return register


def register_defense(name: str) -> Callable[[T], T]:
    """Decorates a frozen dataclass that extends `DefenseSpec`, to make it available as `defense=name`."""

    def set_name(spec_class: type[DefenseSpec]) -> type[DefenseSpec]:
        spec_class.name = name
        return spec_class

    return _create_decorator(DEFENSES, name, set_name)


def register_attack(name: str) -> Callable[[T], T]:
    """Decorates a class or function that builds an attack from a threat, for `attacks=[name]` and `extra_attacks`."""
    return _create_decorator(ATTACKS, name, lambda build: AttackPreset("custom", lambda context: build(context.threat)))


def register_architecture(name: str, **defaults: Any) -> Callable[[T], T]:
    """Decorates a function from `(image_shape, class_count)` to a Keras model, to make it available as `model=name`.

    `defaults` are its own defaults for the options of `train`, such as `epochs=30`.
    """
    return _create_decorator(ARCHITECTURES, name, lambda build: Architecture(lambda *args: build(*args[:2]), defaults))


def register_objective(name: str) -> Callable[[T], T]:
    """Decorates a subclass of `TrainingObjective`, to make it available as `adv=name`."""
    return _create_decorator(OBJECTIVES, name, lambda objective_class: objective_class)


def create_defense(name: str | DefenseSpec | None, **options: Any) -> DefenseSpec:
    """Returns the registered defense with `options`. None names no defense. An option that is None has its default."""
    if isinstance(name, DefenseSpec):
        spec_class, values = type(name), vars(name).copy()
    else:
        spec_class, values = DEFENSES[name or "none"], {}
    declared = get_options(spec_class)
    for key, value in options.items():
        if key in declared and value is not None:
            values[key] = value
        elif value is not None and value is not False:
            raise InputError(f"`{key}` does not apply to `defense={spec_class.name}`.")
    for key in (key for key in declared if declared[key].default is dataclasses.MISSING and key not in values):
        raise InputError(f"`defense={spec_class.name}` requires `{key}`.")
    return spec_class(**values)


def import_module(name: str) -> Any:
    """Imports a module by name, also from the working directory, or by the path of its .py file."""
    path = Path(name).expanduser()
    directory, module = (path.parent, path.stem) if path.suffix == ".py" else (Path(), name)
    sys.path.append(str(directory.resolve()))
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"Cannot import {name}: {error}") from error
