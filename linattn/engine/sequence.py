"""A prompt and its growing answer, as the scheduler sees them."""

from __future__ import annotations

from array import array
from collections import abc
from typing import NamedTuple

from linattn.engine.guide import Guide
from linattn.engine.options import Options, ban_mask
from linattn.engine.request import Request
from linattn.engine.sampler import Draw, Penalties
from linattn.errors import InputError
from linattn.models.prompts import EncodedPrompt, PromptEncoder
from linattn.operators.choices import Doubt


class Share(NamedTuple):
    """A sequence's part in a pass."""

    start: int  # its length before
    size: int  # its tokens, without the drafts
    drafts: abc.Sequence[int]
    first_row: int  # among the pass's tokens
    logit_row: int | None  # the first of its logits, if it draws

    @property
    def draws(self) -> int:
        return 0 if self.logit_row is None else 1 + len(self.drafts)

    @property
    def doubt(self) -> Doubt | None:
        """Its drafts, for as long as the host has not read how many were accepted."""
        return Doubt(self.logit_row, len(self.drafts)) if self.drafts and self.logit_row is not None else None


class Sequence:
    """`tokens` has the prompt and then the answer so far. The answer has at most `limit` tokens."""

    def __init__(
        self, prompt: EncodedPrompt, past: array[int], options: Options, prompts: PromptEncoder
    ) -> None:
        """`past` has the tokens of a caller's state, which come before the prompt."""
        self.tokens = array("i", prompt.ids)
        self.prompt_length = len(self.tokens)
        self.last_role = prompt.last_role
        self.options = options
        self.request = Request(prompts, past + self.tokens, prompt, options)
        room = prompts.context - len(past) - self.prompt_length
        self.limit = room if options.max_tokens is None else min(room, options.max_tokens)
        self.has_run = False
        self.may_draft = True
        self.is_spoilt = False  # whether its logits were not finite, so that nothing of it may be kept
        if prompt.begun and options.governs_answer:
            raise InputError(
                "continue_final_message cannot go with a schema, or with a call that is required"
            )
        self.guide: Guide | None = None
        if options.has_grammar or options.thinking_budget is not None:
            start = prompts.thinking_after(prompt, past + self.tokens)
            self.guide = Guide(options, prompts, prompt.syntax, start)
        self._vocabulary = prompts.vocabulary
        penalties = Penalties(
            self.tokens,
            self.prompt_length,
            presence=options.presence_penalty,
            frequency=options.frequency_penalty,
            repetition=options.repetition_penalty,
            biases=options.logit_bias,
        )
        self._penalties = penalties if penalties.needs_counts or penalties.biases else None

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def is_finished(self) -> bool:
        return self.request.finish_reason is not None

    @property
    def reusable(self) -> int:
        """The most of its first tokens that need not run. The others must, for their logits."""
        scores = self.request.prompt_logprobs
        if scores is not None and len(scores) < self.prompt_length - 1:
            return len(scores)
        return len(self.tokens) - 1

    def draws(self, first_row: int, drafts: abc.Sequence[int]) -> list[Draw]:
        """For its next token, and for the one after each draft."""
        options, drafts = self.options, list(drafts)
        counts = range(len(drafts) + 1)
        banned = [options.banned(self.generated + count, self.tokens, drafts[:count]) for count in counts]
        if self.guide:
            masks = self.guide.masks(drafts, banned)
        else:
            masks = [ban_mask(ids, self._vocabulary) if ids else None for ids in banned]
        # Nothing may be accepted after the answer's end, so that token counts as drawn and not as guessed.
        guesses = [-1 if draft in options.ends else draft for draft in drafts]
        return [
            Draw(
                row=first_row + count,
                sampling=options.sampling,
                number=self.generated + count,
                penalties=self._penalties,
                drafts=drafts[:count],
                banned=masks[count],
                logprobs=options.logprobs,
                guess=guesses[count] if count < len(drafts) else None,
            )
            for count in counts
        ]

    def draft_draw(self, row: int, depth: int, unread: Share | None) -> Draw:
        """For a guess at the token `depth` places after its next one, with that token's random numbers.

        `unread` is its share of a pass whose tokens come before those, and have not been received.
        """
        draw = Draw(row, self.options.sampling, self.generated + depth, self._penalties)
        if unread is None:
            return draw
        return draw._replace(
            number=draw.number + unread.draws, drafts=list(unread.drafts), doubt=unread.doubt
        )

    def append(self, token: int, logprobs: tuple[float, dict[int, float]] | None = None) -> None:
        self.tokens.append(token)
        reason = "length" if self.generated == self.limit else None
        if self.guide and token not in self.options.ends:
            self.guide.add(token)
            if self.guide.is_complete and (reason or not self.options.ends):
                reason = "stop"
        self.request.append(token, logprobs, reason)
