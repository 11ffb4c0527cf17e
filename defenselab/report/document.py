"""The base of reports and certificates."""

import abc
import html
import os
from pathlib import Path
from typing import Any

from defenselab.storage import files


class Document(abc.ABC):
    """A result that is stored as JSON and shown as a page."""

    @abc.abstractmethod
    def to_html(self) -> str:
        """Returns a self-contained page."""

    @abc.abstractmethod
    def _to_json(self) -> dict[str, Any]: ...

    def _repr_html_(self) -> str:
        """The frame keeps the page's styles out of a notebook."""
        page = html.escape(self.to_html())
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:48rem;border:0"></iframe>'

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the page if `path` ends in .html, and JSON otherwise."""
        if Path(path).suffix.lower() in (".html", ".htm"):
            files.write_text(Path(path), self.to_html())
        else:
            files.write_json(Path(path), self._to_json())
