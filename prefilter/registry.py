"""A mapping from names to implementations, which users can extend."""

import importlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from prefilter.errors import InputError

T = TypeVar("T")


class Registry(Mapping[str, T]):
    """
    Args:
        parameter: The parameter that selects an entry, for error messages.
        builtins: For each module, the names that it registers. It is imported when one of them is looked up.
        load_plugins: Registers third-party entries. It is called before the names are listed.
    """

    def __init__(self, parameter: str, builtins: Mapping[str, Sequence[str]], load_plugins: Callable[[], None]) -> None:
        self._parameter, self._load_plugins = parameter, load_plugins
        self._builtin_modules = {name: module for module, names in builtins.items() for name in names}
        self._entries: dict[str, tuple[str, T]] = {}

    def add(self, name: str, entry: T, module: str) -> None:
        """Only the `module` that owns a name may replace its entry, as when a notebook cell runs again."""
        if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            raise InputError(f"Expected a name of lowercase letters, digits and underscores. Received {name!r}.")
        owner = self._entries[name][0] if name in self._entries else self._builtin_modules.get(name, module)
        if owner != module:
            raise InputError(f"{module} cannot register {name!r} for `{self._parameter}`: {owner} already has.")
        self._entries[name] = module, entry

    def __getitem__(self, name: str) -> T:
        if name not in self:
            raise InputError(
                f"Expected `{self._parameter}` to be one of {', '.join(self)}. Received {name!r}. "
                "If a plugin provides it, import that module or name it with `plugin`."
            )
        if name not in self._entries:
            importlib.import_module(self._builtin_modules[name])
        return self._entries[name][1]

    def __contains__(self, name: object) -> bool:
        return name in self._builtin_modules or name in list(self)

    def __iter__(self) -> Iterator[str]:
        self._load_plugins()
        return iter(self._builtin_modules | self._entries)

    def __len__(self) -> int:
        return sum(1 for _ in self)
