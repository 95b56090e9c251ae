"""Serves several conversations at once with an Engine. Each takes its next turn when its answer ends.

Usage: python examples/serve.py [BACKEND [MODEL]]. It needs linattn's extra `models`.
"""

import sys
from collections.abc import Iterator

import linattn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = (
    "You help pupils with their geography homework. Answer each question in one short sentence, "
    "and add nothing that was not asked for."
)
COUNTRIES = {"A": ["France", "Spain"], "B": ["Italy", "Japan"], "C": ["Germany"], "D": ["Russia", "England"]}


def serve(engine: linattn.Engine, questions: dict[str, Iterator[str]]) -> None:
    chats = {user: [{"role": "system", "content": SYSTEM}] for user in questions}
    users: dict[linattn.Request, str] = {}

    def ask(user: str) -> None:
        # The whole chat is submitted every time. The engine finds what it has computed before.
        if question := next(questions[user], None):
            chats[user].append({"role": "user", "content": question})
            users[engine.submit(chats[user], max_tokens=12, temperature=0, stop="\n")] = user

    for user in chats:
        ask(user)
    while engine.busy:
        for request in engine.step():  # a server would send on what `request.text` has gained
            if request.finish_reason:
                user = users.pop(request)
                print(f"{user}: {request.error or request.text} [{request.reused} tokens reused]")
                chats[user].append({"role": "assistant", "content": request.text})
                ask(user)


if __name__ == "__main__":
    backend = sys.argv[1] if len(sys.argv) > 1 else "auto"
    model = linattn.load_model(sys.argv[2] if len(sys.argv) > 2 else MODEL, backend)
    serve(
        linattn.Engine(model),
        {user: (f"What is the capital of {name}?" for name in own) for user, own in COUNTRIES.items()},
    )
