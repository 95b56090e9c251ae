"""`Engine`: many requests on one model."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from linattn.api.recording import refuse
from linattn.api.sequence_pool import Footprint
from linattn.engine.budget import Budget
from linattn.engine.draft_model import DraftModel
from linattn.engine.draft_predictor import PredictorDrafts
from linattn.engine.drafts import Drafter, Lookup
from linattn.engine.model import Model
from linattn.engine.options import BYTE_COUNT
from linattn.engine.prefix_cache import PrefixCache
from linattn.engine.prefix_files import PrefixFiles
from linattn.engine.request import Request
from linattn.engine.saved_prefixes import SavedPrefixes, model_key
from linattn.engine.scheduler import Scheduler
from linattn.engine.sequence import Sequence
from linattn.errors import InputError, TooLongError
from linattn.interrupts import with_signals_held
from linattn.models.decoder import MOST_DRAWS
from linattn.models.prompts import Prompt
from linattn.operators.base import Param
from linattn.paths import user_path
from linattn.runtime.free_memory import device_free

_DRAFT_NAMES = ("auto", "mtp", "lookup")
_SEQUENCES = Param(int, 32, "")
_DISK_BYTES = 2**34
_NOT_RECORDED = "an engine takes its own steps, which cannot be recorded: call it outside record()"
_TYPICAL_TOKENS = 2048  # of a sequence, by which a model and its draft model share the memory


def _default_limit(model: Model) -> int:
    device = model.device
    free = device_free(device)
    return free * 3 // 4 if device.kind == "gpu" else free // 4


def _footprint(
    model: Model, draft: str | Model | None, formats: Mapping[str, str | None], role: str = "verified"
) -> Footprint:
    has_predictor = draft == "mtp"
    layers = model.new_layers(None if draft is None else role, has_predictor, **formats)
    settings = [layer.settings for layer in layers]
    with model.device.runtime.lock:
        return Footprint(settings, model.decoder.formats(settings), has_predictor)


def _best_draft(model: Model, limit: int, formats: Mapping[str, str | None]) -> str | None:
    """The model's own predictor, unless that would take much of the room for a sequence."""
    if not model.drafts_by_default:
        return None
    budgets = [Budget(model.device, _footprint(model, draft, formats), limit, 1) for draft in ("mtp", None)]
    with_drafts, without = (budget.most_tokens for budget in budgets)
    return "mtp" if with_drafts >= min(model.context, 0.75 * without) else None


def _prefix_files(folder: str | os.PathLike[str] | None, limit: int | None) -> PrefixFiles | None:
    limit = _DISK_BYTES if limit is None else BYTE_COUNT.check("cache_dir_limit", limit)
    if folder is None:
        return None
    return PrefixFiles(user_path("cache_dir", folder, "a folder"), limit)


def _saved_prefixes(model: Model, files: PrefixFiles, footprint: Footprint) -> SavedPrefixes:
    facts = {"model": model.identity.facts, "dtype": model.dtype, "graph": model.own_graph}
    return SavedPrefixes(files, model_key(facts, footprint), footprint)


def _check_draft(model: Model, draft: object) -> None:
    if not isinstance(draft, Model):
        if not (draft is None or (isinstance(draft, str) and draft in _DRAFT_NAMES)):
            raise InputError(
                f"draft is {draft!r}; expected None, 'auto', 'mtp', 'lookup' or the result of load_model()"
            )
        if draft == "mtp" and model.predictor is None:
            raise InputError(f"draft is 'mtp', and {model} has no layer for multi-token prediction")
        return
    ours, theirs = model.prompts.tokenizer, draft.prompts.tokenizer
    if draft.vocabulary == model.vocabulary or not (ours.is_present and theirs.is_present):
        return
    # Sizes of one family pad their vocabularies differently, and a larger one may add some tokens.
    smaller, larger = sorted((ours.library.get_vocab(), theirs.library.get_vocab()), key=len)
    if not smaller.items() <= larger.items():
        raise InputError(
            f"draft has another tokenizer, and a vocabulary of {draft.vocabulary}; the model has "
            f"{model.vocabulary}"
        )


class Engine:
    """Generates for many prompts at once. Requests join and end at any step, and share what starts alike.

    model: from `load_model`.
    max_sequences: the most requests that run together. The others wait, as do any past 256.
    memory_limit: the most bytes for the states of requests and for kept prefixes; weights and scratch are
        apart. By default, three quarters of what the model leaves of a GPU, or a quarter of what it leaves of
        the host's memory.
    draft: "mtp" guesses tokens with the model's own layer for multi-token prediction, and "auto" does so if
        it has one. "lookup" guesses from repeats in the context, a `Model` with the same tokenizer with that
        model, and None never. Guesses are verified, so the output is the same, but for rounding.
    k_format, v_format: how keys and values are stored, as in `KVCache`.
    cache_dir: a folder for kept prefixes. They go there when memory is short and at `close`, and serve later
        engines of the same model, in any process.
    cache_dir_limit: the most bytes there; 16 GiB by default.

    Call `generate`; or call `submit`, and then `step` while the engine is `busy`. Nothing is computed in
    the background. Bad arguments raise `InputError`. `scheduler` and `cache` are internal.
    """

    def __init__(
        self,
        model: Model,
        *,
        max_sequences: int = 32,
        memory_limit: int | None = None,
        draft: str | Model | None = "auto",
        k_format: str | None = None,
        v_format: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_dir_limit: int | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise InputError(f"model is a {type(model).__name__}; expected the result of load_model()")
        _check_draft(model, draft)
        sequences = min(_SEQUENCES.check("max_sequences", max_sequences), MOST_DRAWS)
        limit = BYTE_COUNT.check("memory_limit", memory_limit)
        self._model = model
        self._limit = _default_limit(model) if limit is None else limit
        self._lock = threading.Lock()
        self._is_closed = False
        files = _prefix_files(cache_dir, cache_dir_limit)

        formats = {"k_format": k_format, "v_format": v_format}
        if draft == "auto":
            draft = _best_draft(model, self._limit, formats)
        models = [model, draft] if isinstance(draft, Model) else [model]
        roles = zip(models, ("verified", "made"), strict=False)
        footprints = [_footprint(each, draft, formats, role) for each, role in roles]
        sizes = [x.slot_bytes(1) + x.cache_bytes(_TYPICAL_TOKENS, _TYPICAL_TOKENS) for x in footprints]
        caches: list[PrefixCache] = []
        for each, footprint, size in zip(models, footprints, sizes, strict=True):
            budget = Budget(each.device, footprint, self._limit * size // sum(sizes), sequences)
            saved = _saved_prefixes(model, files, footprint) if files and not caches else None
            caches.append(PrefixCache(budget, sequences, each.decoder.most_rows, saved))
        drafter: Drafter | None = None
        if isinstance(draft, Model):
            drafter = DraftModel(draft.decoder, draft.sampler, caches[1], model.vocabulary)
        elif draft == "mtp" and model.predictor:
            drafter = PredictorDrafts(model.predictor, model.sampler, caches[0], model.vocabulary)
        elif draft == "lookup":
            drafter = Lookup()
        self.cache = caches[0]
        self.scheduler = Scheduler(model.decoder, model.sampler, self.cache, drafter)

    @property
    def busy(self) -> bool:
        """Whether a request has yet to end. It answers at once, even while another thread steps."""
        return bool(self.scheduler.unfinished)

    def _sequence(self, prompt: Prompt, options: Mapping[str, Any]) -> Sequence:
        if self._is_closed:
            raise InputError("the engine has been closed")
        if "state" in options:
            raise InputError("an Engine takes no option 'state', since it keeps the states itself")
        sequence = self._model.sequence(prompt, options)
        most = self.cache.budget.most_tokens
        has_length = options.get("max_tokens") is not None
        needed = sequence.prompt_length + (sequence.limit if has_length else min(1, sequence.limit))
        if needed > most:
            raise TooLongError(
                f"the prompt and its answer need room for {needed} tokens, and memory_limit={self._limit} "
                f"holds {most}"
            )
        sequence.limit = min(sequence.limit, most - sequence.prompt_length)
        return sequence

    def submit(self, prompt: Prompt, **options: Any) -> Request:
        """Queues a prompt and returns its `Request`. It computes nothing, and any thread may call it.

        prompt: text, token ids or chat messages. Give the whole conversation; known prefixes are reused.
        options: those of `Model.generate`, but for `state`. With no `max_tokens`, an answer ends where the
            context or the memory does.

        Raises `InputError` for a bad prompt or option, and if the prompt and `max_tokens` could never fit
        `memory_limit`.
        """
        sequence = self._sequence(prompt, options)
        self.scheduler.add(sequence)
        return sequence.request

    def step(self) -> list[Request]:
        """Takes one pass of the model. Returns the requests that gained tokens or ended, which may be none.

        Ctrl-C is raised once the step is whole, and the next step returns its requests too. If the driver
        fails it raises `BackendError`; requests keep their tokens, and go on from those at the next step.
        Raises `InputError` inside `record()`.
        """
        refuse(_NOT_RECORDED)
        with self._lock:
            with_signals_held(self.scheduler.step)
            changed = list(self.scheduler.changed)
            self.scheduler.changed.clear()
        return changed

    def close(self) -> None:
        """Cancels the requests that have not ended, saves the kept prefixes in `cache_dir`, and frees memory.

        The engine then refuses prompts. Leaving `with Engine(...) as engine` closes it too.
        """
        refuse(_NOT_RECORDED)
        with self._lock, self._model.device.runtime.lock:
            if not self._is_closed:
                self._is_closed = True
                with_signals_held(self.scheduler.cancel_all)
                self.cache.close()
                if self.scheduler.drafter:
                    self.scheduler.drafter.clear()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(self, prompts: Iterable[Prompt], **options: Any) -> list[Request]:
        """Submits all prompts, steps until they end, and returns a list of their `Request`s, in order.

        prompts: a list of prompts, each as for `submit`.
        options: those of `submit`, for every prompt.

        It raises what `submit` and `step` do. If one prompt is refused, none is submitted. If it is
        interrupted, they are cancelled. A request that fails by itself raises nothing, so look at its
        `finish_reason`. Requests that were submitted apart go on meanwhile, and the next `step` returns those
        that changed.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise InputError(f"prompts is {repr(prompts)[:80]}; expected a list of prompts")
        sequences = deque(self._sequence(prompt, options) for prompt in prompts)
        requests = [sequence.request for sequence in sequences]
        changed: dict[Request, None] = {}
        try:
            while sequences:
                self.scheduler.add(sequences.popleft())
            for request in requests:
                while request.finish_reason is None:
                    changed |= dict.fromkeys(self.step())
        finally:
            for request in requests:
                request.cancel()
                changed.pop(request, None)
            self.scheduler.changed.update(changed)
        return requests
