"""A chat that edits an earlier turn. The engine reuses what comes before the edit.

Usage: python examples/chat.py [BACKEND [MODEL]]. It needs linattn's extra `models`.
"""

import sys
from typing import Any

import linattn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Chat:
    def __init__(self, engine: linattn.Engine) -> None:
        self.engine = engine
        self.messages: list[dict[str, Any]] = []

    def say(self, text: str) -> None:
        # The whole chat is submitted every time. The engine finds what it has computed before.
        self.messages.append({"role": "user", "content": text})
        (answer,) = self.engine.generate([self.messages], temperature=0, max_tokens=24)
        if answer.error:
            raise answer.error
        self.messages.append(answer.message)
        print(f"> {text}\n{answer.text}\n[reused {answer.reused} of {answer.prompt_length} tokens]\n")

    def edit(self, turn: int, text: str) -> None:
        """Replaces the user's turn of that number, counted from 0, and drops all after it."""
        print(f"Editing turn {turn}")
        del self.messages[2 * turn :]
        self.say(text)


if __name__ == "__main__":
    backend = sys.argv[1] if len(sys.argv) > 1 else "auto"
    chat = Chat(linattn.Engine(linattn.load_model(sys.argv[2] if len(sys.argv) > 2 else MODEL, backend)))
    chat.say("What is the capital of France?")
    chat.say("What is the capital of Spain?")
    chat.say("What is the capital of Italy?")
    chat.edit(1, "What is the capital of Japan?")
