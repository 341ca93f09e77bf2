"""Hands a worker's question to whoever can answer it. The engine's thread runs none of the user's code."""

import threading
from collections.abc import Callable

from nbgpu._engine.call import Call
from nbgpu._protocol.messages import Need, Prompt, Question
from nbgpu._transfer.pickling.exceptions import pack_error
from nbgpu._util.errors import Error


def pass_on(call: Call | None, question: Question, reply: Callable[[object], None]) -> None:
    """`call` is None in the replay of a setup step."""
    if isinstance(question, Need):
        name, supply = question.name, call.supply if call else None
        if supply is None:
            return reply(f"The notebook's `{name}` is not known to this setup.")
        threading.Thread(
            target=lambda: reply(supply(name)), name=f"nbgpu-packing-{name}", daemon=True
        ).start()
    elif isinstance(question, Prompt):
        if call is not None:
            call.prompts.append((question.text, reply))
    elif call is None or not call.sink.take_question(question, reply):
        reply(pack_error(Error("The search that this trial or study belongs to has ended.")))
