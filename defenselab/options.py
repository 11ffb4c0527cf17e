"""Dataclass fields that are validated, documented and turned into flags from one declaration."""

import dataclasses
import math
import numbers
import types
import typing
from collections.abc import Collection
from typing import Any, Literal, TypeVar

from prefilter.errors import InputError

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Option:
    name: str
    value_type: Any
    default: Any
    help: str = ""
    minimum: float = -math.inf
    maximum: float = math.inf
    choices: Collection[str] = ()


def option(default: Any, help: str, minimum: float = 0, maximum: float = math.inf) -> Any:
    """Declares a field with its help text and, if it is a number, its range."""
    return dataclasses.field(default=default, metadata={"help": help, "minimum": minimum, "maximum": maximum})


def get_options(config_class: type) -> dict[str, Option]:
    """Returns a dataclass's fields, with `None` removed from their types and a `Literal` turned into choices."""
    options, hints = {}, typing.get_type_hints(config_class)
    for field in dataclasses.fields(config_class):
        value_type = hints[field.name]
        if typing.get_origin(value_type) in (types.UnionType, typing.Union):
            value_type = typing.get_args(value_type)[0]
        choices = typing.get_args(value_type) if typing.get_origin(value_type) is Literal else ()
        metadata = {key: field.metadata[key] for key in ("help", "minimum", "maximum") if key in field.metadata}
        options[field.name] = Option(
            field.name, str if choices else value_type, field.default, choices=choices, **metadata
        )
    return options


def validate_options(config: Any) -> None:
    """Checks the fields of a frozen dataclass, and converts NumPy numbers so that they can be stored as JSON."""
    for name, declared in get_options(config.__class__).items():
        value = getattr(config, name)
        if value is not None and declared.choices and value not in declared.choices:
            raise InputError(f"Expected `{name}` to be one of {', '.join(declared.choices)}. Received {value!r}.")
        if value is not None and declared.value_type == tuple[float, ...]:
            object.__setattr__(config, name, tuple(map(float, [value] if isinstance(value, numbers.Real) else value)))
        if value is not None and declared.value_type in (int, float):
            kind, noun = (numbers.Integral, "an integer") if declared.value_type is int else (numbers.Real, "a number")
            if not (
                isinstance(value, kind)
                and math.isfinite(value)
                and declared.minimum <= float(value) <= declared.maximum
            ):
                bounds = f"of at least {declared.minimum:g}" + f" and at most {declared.maximum:g}" * (
                    declared.maximum < math.inf
                )
                raise InputError(f"Expected `{name}` to be {noun} {bounds}. Received {value!r}.")
            object.__setattr__(config, name, declared.value_type(value))


def with_defaults(config: T, **defaults: Any) -> T:
    """Fills in the fields of a dataclass that are None."""
    missing = {name: value for name, value in defaults.items() if getattr(config, name) is None}
    return dataclasses.replace(config, **missing)  # type: ignore[type-var]
