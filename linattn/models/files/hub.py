"""Fetches a model from the Hugging Face hub, or finds it among earlier downloads."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import constants

from linattn.errors import InputError
from linattn.models.files.checkpoint import Settings
from linattn.models.files.folder import INDEX, read_config, shards
from linattn.models.files.predictor_file import predictor_files

# How long the hub may stay silent before earlier downloads are used.
_WAIT_SECONDS = 5

_ADAPTER = "adapter_config.json"
_SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    INDEX,
)
# What a tokenizer is built from where there is no tokenizer.json.
_VOCABULARY_FILES = ("vocab.json", "merges.txt", "tokenizer.model", "tiktoken.model")

# The words that mark a GGUF file which goes with a model: a drafter, an importance matrix or a projector.
_COMPANION_WORDS = ("mtp", "dflash", "eagle3", "imatrix", "mmproj")


def _cause(error: Exception) -> str:
    return next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)


def _words(name: str) -> list[str]:
    return re.split(r"[^a-z0-9]+", name.lower())


def _marks(file: str) -> int:
    return sum(word in _COMPANION_WORDS for word in _words(file))


def _is_named_as_companion(file: str, repository: str) -> bool:
    """Whether the name settles it. "MTP" or "imatrix" further into a name may describe a whole model."""
    first = _words(PurePosixPath(file).name)[0]
    starts_as_model = first == _words(PurePosixPath(repository).name)[0]
    return "mmproj" in file.lower() or (first in _COMPANION_WORDS and not starts_as_model)


def _snapshot(name: str) -> Path | None:
    """The folder of earlier downloads, however few of the repository's files it has."""
    try:
        return Path(huggingface_hub.snapshot_download(name, local_files_only=True, ignore_patterns="*"))
    except (OSError, ValueError):
        return None


class Repository:
    """A model on the hub or, when that does not answer, what earlier downloads have left of it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._failure: str | None = None  # why the hub's own list is not used
        snapshot = _snapshot(name)
        timeout = _WAIT_SECONDS if snapshot else constants.HF_HUB_ETAG_TIMEOUT
        # The errors of the hub, of its HTTP client and of the disk have no common base but Exception.
        try:
            listing = huggingface_hub.model_info(name, files_metadata=True, timeout=timeout)
        except Exception as error:
            self._failure = _cause(error)
            if snapshot is None:
                raise InputError(
                    f"{name} is no folder or file here, and the Hugging Face hub did not give it: "
                    f"{self._failure}"
                ) from error
            self._commit: str | None = snapshot.name
            self._sizes = {
                path.relative_to(snapshot).as_posix(): path.stat().st_size
                for path in snapshot.rglob("*")
                if path.is_file()
            }
        else:
            self._commit = listing.sha
            self._sizes = {file.rfilename: file.size or 0 for file in listing.siblings or ()}

    def gguf(self, tag: str) -> Path:
        """The model's file with this tag, or its first part.

        Of several, such as Q4_K_M and UD-Q4_K_M, it is the one with the shortest name.
        """
        pattern = re.compile(rf"((?:.*[-._/])?{re.escape(tag)})(-\d{{5}}-of-\d{{5}})?\.gguf", re.IGNORECASE)
        parts: dict[str, list[str]] = {}  # by the name that they share
        for file in sorted(self._sizes):
            if (found := pattern.fullmatch(file)) and not _is_named_as_companion(file, self._name):
                parts.setdefault(found[1], []).append(file)
        if not parts:
            others = ", ".join(file for file in sorted(self._sizes) if file.endswith(".gguf")) or "none"
            raise self._lacks(f"GGUF file of a model for {tag!r}; its GGUF files are: {others}")
        # Where the model's own name has such a word too, its size tells it from its companions.
        sizes = {stem: sum(self._sizes[file] for file in files) for stem, files in parts.items()}
        models = [stem for stem in parts if not _marks(stem) or 2 * sizes[stem] >= max(sizes.values())]
        chosen = min(models, key=lambda stem: (_marks(stem), len(stem)))
        return self._fetch(parts[chosen])[0]

    def predictor(self, model: Path) -> list[Path]:
        """Fetches the `mtp-` file that goes with a GGUF file, if the repository has one."""
        return self._fetch(map(str, predictor_files(model, map(PurePosixPath, self._sizes))[:1]))

    def folder(self, screen: Callable[[Settings], object]) -> Path:
        """The model's folder. `screen` is given the config before any weights are downloaded."""
        if "config.json" not in self._sizes:
            if _ADAPTER in self._sizes:
                raise InputError(
                    f"{self._name} has only an adapter ({_ADAPTER}), which is not supported: "
                    "merge it into its base model, and load that"
                )
            raise self._lacks(f"config.json; for a GGUF file, name its type, as in {self._name}:Q4_K_M")
        folder = self._fetch(self._matching("config.json", _ADAPTER))[0].parent
        screen(read_config(folder))
        if not self._matching(INDEX, "model.safetensors"):
            raise self._lacks("safetensors weights; pickled .bin ones can run code, so are never loaded")
        self._fetch(self._matching(*_SMALL_FILES))
        if "tokenizer.json" not in self._sizes:
            self._fetch(self._matching(*_VOCABULARY_FILES))
        self._fetch(shards(folder))
        return folder

    def _matching(self, *patterns: str) -> list[str]:
        return [file for pattern in patterns for file in self._sizes if fnmatchcase(file, pattern)]

    def _lacks(self, what: str) -> InputError:
        if self._failure is None:
            return InputError(f"{self._name} has no {what}")
        return InputError(
            f"the Hugging Face hub did not give {self._name} ({self._failure}), "
            f"and what was downloaded earlier has no {what}"
        )

    def _fetch(self, files: Iterable[str]) -> list[Path]:
        """The hub is asked only for files that the cache lacks, so a cached model waits for it once."""
        paths = []
        for file in files:
            cached = huggingface_hub.try_to_load_from_cache(self._name, file, revision=self._commit)
            paths.append(Path(cached) if isinstance(cached, str) else self._download(file))
        return paths

    def _download(self, file: str) -> Path:
        if self._failure is not None:
            raise self._lacks(file)
        try:
            return Path(huggingface_hub.hf_hub_download(self._name, file))
        except Exception as error:
            raise InputError(f"downloading {file} of {self._name} failed: {_cause(error)}") from error
