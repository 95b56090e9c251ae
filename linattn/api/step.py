"""Takes a step: runs calls and advances their states, wholly or not at all.

A step goes plan, reserve, submit. Whatever can fail comes before the submit, and leaves every ledger as
it was. The submit and the change of ledgers that goes with it are one loop that nothing interrupts.
"""

from __future__ import annotations

from collections.abc import Sequence

from linattn.api import edits
from linattn.errors import HalfDoneError, OutOfMemoryError, StateError
from linattn.interrupts import Action, assign, perform
from linattn.memory.layer import Holding, Layer
from linattn.memory.page_store import PageStore
from linattn.operators.call import Batch, Call
from linattn.operators.edit import Shared
from linattn.runtime.buffers import Buffer
from linattn.runtime.device import Device
from linattn.runtime.runtime import Commands


def check_device(home: Device, device: Device) -> None:
    if home.runtime is not device.runtime:
        raise StateError(
            f"state is on {home.spec} ({home.name}); the call is on {device.spec} ({device.name})"
        )


def _bind(call: Call, batch: Batch, buffers: Sequence[Buffer]) -> Commands:
    runtime, program = call.device.runtime, call.program(batch, len(buffers)).for_table(batch.table)
    commands = runtime.bind(program, buffers)
    runtime.write_table(program, batch.table)
    return commands


def _reserve(call: Call, batch: Batch, held: Holding) -> Batch:
    """Takes the pages that a batch needs. If memory is short, it is planned again with none to spare."""
    try:
        if batch.taken is not None:
            PageStore.reserve([held.store], batch.taken)
    except OutOfMemoryError:
        batch = call.plan(held.ledger, held.store.usage, grows_ahead=False) or batch
        PageStore.reserve([held.store], batch.taken or held.store.usage)
    return batch


def take_call(call: Call, buffers: list[Buffer], layer: Layer | None, then: Sequence[Action] = ()) -> None:
    """Takes a step of one call, and performs `then` with it. Hold the runtime's lock."""
    runtime = call.device.runtime
    if layer is None:
        runtime.submit(_bind(call, call.batch, buffers), then, buffers)
        return
    held = layer.held if layer.held.store else call.open(layer)
    store = held.store
    if store.unsettled:
        store.settle()
    batch = call.advance(held.ledger, store.usage)
    if batch is None:
        take_on_drafts([(call, buffers, layer)], then)
        return
    batch = _reserve(call, batch, held)
    commands = _bind(call, batch, buffers + store.buffers)
    commits = [assign(held, "ledger", batch.ledger), assign(layer, "held", held), *then]
    if batch.kept is not None:
        commits += PageStore.commit([store], batch.kept)
    try:
        runtime.submit(commands, commits, buffers)
    except HalfDoneError:
        edits.lose([layer])
        raise


def take_on_drafts(calls: Sequence[tuple[Call, list[Buffer], Layer | None]], then: Sequence[Action]) -> None:
    """A step that uses a spill file can fail after some launches. So it advances copies of the states.

    A cache's copy shares its pages. It is left out of their counts, so it appends to them in place,
    beyond the cache's own tokens; and no page is given back before the end.
    """
    drafts: dict[Layer, Holding] = {}
    try:
        first_calls = {layer: call for call, _, layer in reversed(calls) if layer}
        for store in filter(None, [layer.held.store for layer in first_calls]):
            store.settle()
        for layer, call in first_calls.items():
            if layer.held.store is None:
                drafts[layer] = call.open(layer)
            else:
                drafts[layer], work = edits.copied(Shared(), layer, layer.held)
                edits.submit(work)
        for call, buffers, own in calls:
            if own is None:
                take_call(call, buffers, None)
                continue
            draft = drafts[own]
            batch = call.advance(draft.ledger, draft.store.usage)
            if batch is None:
                call.stream(buffers, draft)
                continue
            batch = _reserve(call, batch, draft)
            commands = _bind(call, batch, buffers + draft.store.buffers)
            call.device.runtime.submit(commands, [assign(draft, "ledger", batch.ledger)], buffers)
        perform([*(assign(layer, "held", draft) for layer, draft in drafts.items()), *then])
    finally:
        for layer, draft in drafts.items():
            if layer.held is not draft:  # a traceback may keep it, but must not keep its pages
                draft.ledger = draft.ledger.chosen(())
            draft.store.recount()
