"""Generates flags from config dataclasses and registries."""

import dataclasses
import fractions
import re
import typing
from collections.abc import Collection
from typing import Any

from absl import flags

from defenselab.options import Option, get_options
from defenselab.registries import DEFENSES, create_defense
from prefilter.errors import InputError

_TYPE_DESCRIPTIONS = {int: "an integer", float: "a number, such as 0.3 or 8/255"}


def _parse_value(name: str, value_type: Any, text: str) -> Any:
    if typing.get_origin(value_type) is tuple:
        return tuple(_parse_value(name, typing.get_args(value_type)[0], item.strip()) for item in text.split(","))
    try:
        return float(fractions.Fraction(text)) if value_type is float else value_type(text)
    except (ValueError, ZeroDivisionError, OverflowError):
        raise InputError(
            f"Expected `{name}` to be {_TYPE_DESCRIPTIONS.get(value_type, value_type)}. Received {text!r}."
        ) from None


def _parse_choice(declared: Option, text: str) -> Any:
    if not text:
        return declared.default
    if declared.choices and text not in declared.choices:
        raise InputError(f"Expected `{declared.name}` to be one of {', '.join(declared.choices)}. Received {text!r}.")
    return _parse_value(declared.name, declared.value_type, text)


class Flags:
    """One command's flags. After `parse`, `flags[name]` is a value."""

    def __init__(self) -> None:
        self._values, self._options = flags.FlagValues(), dict[str, Option]()

    def add(self, declared: Option, required: bool = False, repeated: bool = False) -> None:
        if declared.name in self._options:
            raise InputError(f"A defense's option is named {declared.name!r}, which is already a flag. Rename it.")
        self._options[declared.name] = declared
        define = flags.DEFINE_boolean if declared.value_type is bool else flags.DEFINE_string
        (flags.DEFINE_multi_string if repeated else define)(
            declared.name, None, "-", flag_values=self._values, required=required
        )

    def add_config(
        self,
        config_class: type,
        required: Collection[str] = (),
        repeated: Collection[str] = (),
        **choices: Collection[str],
    ) -> None:
        """Adds each field that has help text. `choices` lists registered names, which the library validates."""
        for name, declared in get_options(config_class).items():
            if declared.help:
                suffix = f" Registered: {', '.join(choices[name])}." if name in choices else ""
                self.add(dataclasses.replace(declared, help=declared.help + suffix), name in required, name in repeated)

    def add_defense(self, default: str | None, note: str = "") -> None:
        """Call this last. Defenses that have an option of the same name use one flag, which the chosen one parses."""
        self.add(
            Option(
                "defense", str, default, f"The filter in front of the model. {note}".strip(), choices=list(DEFENSES)
            ),
            repeated=True,
        )
        descriptions: dict[tuple[str, bool], list[str]] = {}
        for defense, spec_class in DEFENSES.items():
            for name, declared in get_options(spec_class).items():
                descriptions.setdefault((name, declared.value_type is bool), []).append(
                    f"For {defense}: {_describe(declared)}"
                )
        for (name, is_boolean), lines in descriptions.items():
            self.add(Option(name, bool if is_boolean else str, None, " ".join(lines)))
        self._defense_options = [name for name, _ in descriptions]

    def parse(self, arguments: list[str]) -> None:
        if positional := self._values(["", *arguments])[1:]:
            raise InputError(f"Expected flags such as --name=value. Received {positional[0]!r}.")

    def __getitem__(self, name: str) -> Any:
        return self._convert(self._options[name])

    def _convert(self, declared: Option) -> Any:
        """A repeatable flag gives a list, or its default if it is absent."""
        value = self._values[declared.name].value
        if isinstance(value, str | list):
            values = [_parse_choice(declared, text) for text in ([value] if isinstance(value, str) else value)]
            return values if isinstance(value, list) else values[0]
        return declared.default if value is None else value

    def read_defense_options(self, names: Collection[str]) -> list[dict[str, Any]]:
        """Gives each defense the options that it declares. One that none declares goes to all, which refuse it."""
        given = [key for key in self._defense_options if self[key] is not None]
        declared = [get_options(DEFENSES[name]) for name in names]
        unclaimed = {key: self[key] for key in given if not any(key in options for options in declared)}
        return [
            unclaimed | {key: self._convert(options[key]) for key in given if key in options} for options in declared
        ]

    def read_defenses(self) -> list[Any]:
        names = self["defense"] if isinstance(self["defense"], list) else [self["defense"]]
        return [
            create_defense(name, **options)
            for name, options in zip(names, self.read_defense_options(names), strict=True)
        ]

    def read_defense(self) -> Any:
        defense, *others = self.read_defenses()
        if others:
            raise InputError("This command takes one `defense`.")
        return defense

    def read_config(self, config_class: type) -> dict[str, Any]:
        """Returns the keyword arguments of `config_class`, except for its defense."""
        return {name: self[name] for name, declared in get_options(config_class).items() if declared.help}

    def format_help(self) -> str:
        lines = (f"--{name}: {self.to_flag_names(_describe(declared))}" for name, declared in self._options.items())
        return "\n".join(flags.text_wrap(line, 100, " " * 6, "  ") for line in lines)

    def to_flag_names(self, message: str) -> str:
        """Rewrites each `parameter` and `parameter=value` in a library message as a flag."""
        return re.sub(
            r"`(\w+)(=\S*?)?`", lambda match: f"--{match[0][1:-1]}" if match[1] in self._options else match[0], message
        )


def _describe(declared: Option) -> str:
    default = declared.default if declared.default is not dataclasses.MISSING else None
    if isinstance(default, tuple):
        default = ",".join(f"{item:g}" if isinstance(item, float) else str(item) for item in default)
    choices = f"<{'|'.join(declared.choices)}>: " if declared.choices else ""
    return (
        choices
        + declared.help
        + (f" Default: {default:{'.4g' if isinstance(default, float) else ''}}." if default else "")
    )
