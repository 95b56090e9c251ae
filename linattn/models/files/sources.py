"""From what a user names to a checkpoint: a folder, a GGUF file, or a model on the Hugging Face hub."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import huggingface_hub

from linattn.errors import InputError
from linattn.models.files.checkpoint import Checkpoint, Settings
from linattn.models.files.folder import INDEX, read_config, read_folder, shards
from linattn.models.files.gguf_model import read_model
from linattn.paths import user_path

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?", re.ASCII)
_SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX,
)


def _cause(error: Exception) -> str:
    return next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)


class _Repository:
    """A model on the hub or, when that does not answer, what earlier downloads have left of it."""

    def __init__(self, name: str) -> None:
        self.name, self._is_offline = name, False
        # The errors of the hub, of its HTTP client and of the disk have no common base but Exception.
        try:
            self.files = [file.rfilename for file in huggingface_hub.model_info(name).siblings or ()]
        except Exception as error:
            try:
                folder = Path(huggingface_hub.snapshot_download(name, local_files_only=True))
            except Exception:
                raise InputError(
                    f"{name} is no folder or file here, and the Hugging Face hub did not give it: "
                    f"{_cause(error)}"
                ) from error
            self.files = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
            self._is_offline = True

    def download(self, files: Iterable[str]) -> list[Path]:
        try:
            return [
                Path(huggingface_hub.hf_hub_download(self.name, file, local_files_only=self._is_offline))
                for file in files
            ]
        except Exception as error:
            raise InputError(f"downloading {self.name} failed: {_cause(error)}") from error

    def gguf(self, tag: str) -> Path:
        """Of several files with the tag, such as Q4_K_M and UD-Q4_K_M, the one with the shortest name."""
        pattern = re.compile(rf"((?:.*[-._/])?{re.escape(tag)})(-\d{{5}}-of-\d{{5}})?\.gguf", re.IGNORECASE)
        stems = {x: found[1] for x in self.files if (found := pattern.fullmatch(x)) and "mmproj" not in x}
        if not stems:
            others = ", ".join(file for file in self.files if file.endswith(".gguf")) or "none"
            raise InputError(f"{self.name} has no GGUF file for {tag!r}; its GGUF files are: {others}")
        chosen = min(sorted(stems.values()), key=len)
        return self.download(sorted(file for file, stem in stems.items() if stem == chosen))[0]

    def folder(self, screen: Callable[[Settings], object]) -> Path:
        if "config.json" not in self.files:
            raise InputError(
                f"{self.name} has no config.json; for a GGUF file, name its type, as in {self.name}:Q4_K_M"
            )
        folder = self.download(["config.json"])[0].parent
        screen(read_config(folder))
        if not {INDEX, "model.safetensors"} & set(self.files):
            raise InputError(
                f"{self.name} has no safetensors weights; pickled .bin ones can run code, so are never loaded"
            )
        self.download(file for file in _SMALL_FILES if file in self.files)
        self.download(shards(folder))
        return folder


def open_source(source: Any, screen: Callable[[Settings], object]) -> Checkpoint:
    """`screen` is given the config, and may refuse it before any weights are downloaded."""
    expected = "a folder, a .gguf file or a name on the hub"
    path = user_path("source", source, expected)
    if not os.fspath(source):
        raise InputError(f"source is {source!r}; expected {expected}")
    named = _HUB_NAME.fullmatch(source) if isinstance(source, str) and not source.endswith(".gguf") else None
    if named and not os.path.exists(path):
        repository = _Repository(named[1])
        path = repository.gguf(named[2]) if named[2] else repository.folder(screen)
    if not os.path.isdir(path):
        return read_model(path)
    screen(read_config(path))
    return read_folder(path)
