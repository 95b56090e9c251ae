"""A chat with SmolLM2 that edits an earlier turn. The cache rewinds, so nothing before it runs again.

Usage: python examples/chat.py [BACKEND]. It needs linattn's extra `transformers`.
"""

import sys
from typing import Any

from linattn.transformers import DeviceCache, patch  # first, since it says what to install

# isort: split
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Chat:
    def __init__(self, backend: str) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
        self.model = patch(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), backend)
        # Keys and values rewind any distance. A hybrid model would need DeviceCache(history=...).
        self.cache = DeviceCache()
        self.cached: list[int] = []
        self.messages: list[dict[str, str]] = []

    def say(self, text: str) -> None:
        self.messages.append({"role": "user", "content": text})
        inputs = self.tokenizer.apply_chat_template(
            self.messages, add_generation_prompt=True, return_tensors="pt"
        )
        prompt = inputs["input_ids"][0].tolist()

        # The cache goes back to where it and the prompt part. The prompt's last token must always run.
        kept = 0
        while kept < min(len(self.cached), len(prompt) - 1) and self.cached[kept] == prompt[kept]:
            kept += 1
        dropped = len(self.cached) - kept
        self.cache.crop(-dropped)

        ids = self.model.generate(**inputs, cache=self.cache, do_sample=False, max_new_tokens=24)[0]
        self.cached = ids[:-1].tolist()  # the last token was produced, but not consumed
        reply = self.tokenizer.decode(ids[len(prompt) :], skip_special_tokens=True)
        self.messages.append({"role": "assistant", "content": reply})
        print(f"> {text}\n{reply}\n[kept {kept} tokens, rewound {dropped}, read {len(prompt) - kept}]\n")

    def edit(self, turn: int, text: str) -> None:
        """Replaces the user's turn of that number, counted from 0, and drops all after it."""
        print(f"Editing turn {turn}")
        del self.messages[2 * turn :]
        self.say(text)


if __name__ == "__main__":
    chat = Chat(sys.argv[1] if len(sys.argv) > 1 else "auto")
    chat.say("What is the capital of France?")
    chat.say("What is the capital of Spain?")
    chat.say("What is the capital of Italy?")
    chat.edit(1, "What is the capital of Japan?")
