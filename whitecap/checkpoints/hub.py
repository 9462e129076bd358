"""Loads one part of a model from a folder or the Hub, fetching only that part's files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from whitecap.errors import WhitecapError

HUB_ID = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:/([^@]+))?(?:@(.+))?")  # owner/name[/folder][@revision]


class NotFetchedError(WhitecapError):
    """An export goes on if it can do without the model."""


@dataclass(frozen=True)
class Checkpoint:
    flag: str  # the option that names it, for messages
    location: str
    folder: str = ""
    revision: str | None = None

    @classmethod
    def named(cls, flag: str, name: str) -> "Checkpoint":
        if Path(name).expanduser().exists():
            return cls(flag, str(Path(name).expanduser()))
        if not (match := HUB_ID.fullmatch(name)):
            raise WhitecapError(f"{flag} {name} is neither a folder nor a Hub id such as owner/name.")
        return cls(flag, match[1], match[2] or "", match[3])

    def where(self, part: str = "") -> dict[str, Any]:
        return {"subfolder": "/".join(filter(None, [self.folder, part])), "revision": self.revision}

    def config(self, kind: Any, part: str = "") -> dict[str, Any]:
        with self.explained():
            return dict(kind.load_config(self.location, **self.where(part)))

    def processor(self, kind: Any, part: str = "") -> Any:
        with self.explained():
            return kind.from_pretrained(self.location, **self.where(part))

    def model(self, kind: Any, part: str = "") -> Any:
        with self.explained():
            model, report = kind.from_pretrained(
                self.location, dtype=torch.float32, output_loading_info=True, **self.where(part)
            )
        if missing := sorted(report["missing_keys"]):  # the libraries would fill them at random
            raise WhitecapError(
                f"{self.flag} {self.location} lacks {len(missing)} of a {kind.__name__}'s weights, "
                f"such as {missing[0]}."
            )
        return model.eval().requires_grad_(False)

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # from four libraries and an HTTP client
            cause = str(error).strip().partition("\n")[0]
            if Path(self.location).exists():
                raise WhitecapError(f"{self.flag} {self.location} could not be loaded: {cause}") from error
            raise NotFetchedError(
                f"{self.location} is not a folder here and could not be fetched from the Hub. "
                f"Download it on a connected machine (hf download {self.location} --local-dir FOLDER) "
                f"and pass the folder: {self.flag} {Path('FOLDER', self.folder)}"
            ) from error


def quieten_libraries() -> None:
    """Their notices and progress bars would break into ours."""
    libraries: list[Any] = [diffusers.utils.logging, transformers.utils.logging]
    for library in libraries:
        library.set_verbosity(library.CRITICAL)
        library.disable_progress_bar()
