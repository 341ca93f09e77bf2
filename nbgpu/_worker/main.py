"""A worker's life: start a kernel, then do what the notebook says until it is gone."""

import functools
import os
import threading
import traceback
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from nbgpu import _devices as devices
from nbgpu._backends.local.link import Link
from nbgpu._devices import identity, process_group
from nbgpu._environment import to_notebook
from nbgpu._protocol import messages as m
from nbgpu._transfer.memory import mapping_cache
from nbgpu._transfer.pickling import child_processes
from nbgpu._util import libraries
from nbgpu._util.import_hooks import when_imported
from nbgpu._worker import debugger, gpu_blocks, threads
from nbgpu._worker.executor import Executor
from nbgpu._worker.interrupts import Interrupts
from nbgpu._worker.kernel import start_kernel, start_shell
from nbgpu._worker.log_records import send_record
from nbgpu._worker.output import RichOutput
from nbgpu._worker.questions import Questions

_TIDY_AFTER = 0.02  # seconds without work; futures and loops of calls come quicker, and reuse the memory

_Handlers = dict[type, Callable[[Any], None]]  # for the messages that cannot wait until the item has ended


_has_imports = False  # This process has the notebook's libraries, from before it was a worker.


def before_imports(folder: str) -> None:
    """Prepare an importer, so that the notebook's libraries find there what they would in a worker."""
    global _has_imports
    _has_imports = True
    start_shell(folder)
    libraries.adapt_to_worker()


def serve(link: Link) -> None:
    """Set the process up as a worker, and handle messages until one ends it."""
    inbox: SimpleQueue[Any] = SimpleQueue()
    receipts: SimpleQueue[m.Received] = SimpleQueue()
    interrupts, questions = Interrupts(link.send), Questions(link)
    shell = start_kernel(link.folder)
    debugger.refuse_prompts()
    child_processes.carry_definitions()
    libraries.adapt_to_worker()
    threads.follow_variables()
    at_once: _Handlers = {
        m.Halt: lambda halt: interrupts.halt(*halt),
        m.Answer: questions.answer,
        m.Received: receipts.put,
    }
    threading.Thread(target=_read, args=(link, inbox, at_once), name="nbgpu", daemon=True).start()

    hello: m.Hello = inbox.get()
    identity.own = identity.WorkerInfo(hello.worker, hello.workers, next(iter(hello.gpus), None), hello.gpus)
    identity.own_device = next(iter(hello.devices), None)
    if identity.own_device:
        when_imported("torch", lambda torch: devices.select(hello.devices[0]))
    if "ROLE_RANK" in hello.variables:  # a rank of `spawn`
        when_imported("torch", process_group.keep_rendezvous_local)
    to_notebook.warn = functools.partial(_warn, link)
    to_notebook.log = functools.partial(send_record, link)
    to_notebook.mark = functools.partial(_mark, link)
    to_notebook.publish = functools.partial(_publish, link)
    to_notebook.ask = questions.ask_for_item
    output = RichOutput(shell, to_notebook.publish)
    executor = Executor(link, hello, output, interrupts, questions, receipts)
    link.send(m.Booted())
    while _handle(_next_message(inbox, executor), link, executor):
        continue


def _next_message(inbox: SimpleQueue[Any], executor: Executor) -> object:
    """Wait for a message. If none comes soon, give cached GPU memory back meanwhile."""
    if not executor.is_tidy:
        try:
            return inbox.get(timeout=_TIDY_AFTER)
        except Empty:
            executor.tidy()
    return inbox.get()


def _handle(message: object, link: Link, executor: Executor) -> bool:
    """Do what a message asks. Say whether the worker goes on."""
    match message:
        case m.Batch():
            executor.run(message)
        case m.Plan():
            executor.open(message)
        case m.Close(call, undo):
            executor.close(call, undo)
        case m.DropSegment(key):
            mapping_cache.forget(key)
            gpu_blocks.forget(key)
            executor.is_tidy = False
        case m.Verify(call):
            executor.verify(call)
            link.send(m.Verified(call))
        case m.Release(call):
            executor.close(call, undo=False)
            gpu_blocks.forget_all()
            executor.tidy()
            link.send(m.Verified(call))
        case m.Threads(variables):
            executor.share_cores(variables)
        case m.WarmUp():
            executor.warm_up(message)
        case m.Finish():
            executor.finish()
            return False
        case m.Ping():
            link.send(m.Ready(_has_imports))
        case m.KeepNames(steps):
            executor.keep_names(steps)
        case m.LeaveGroup(workers):
            process_group.leave(workers)
        case m.RunSetup():
            if failure := executor.replay(message):
                link.send(m.SetupFailed(failure))
                return False
    return True


def _read(link: Link, inbox: SimpleQueue[Any], at_once: _Handlers) -> None:
    """Receive messages, in a thread of its own. It ends the process when the notebook has gone."""
    try:
        while True:
            _dispatch(link.receive(), inbox, at_once)
    except EOFError:
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _dispatch(messages: Any, inbox: SimpleQueue[Any], at_once: _Handlers) -> None:
    """Handle or queue each message. As a variable of `_read`, the last would live until the next came."""
    for message in messages:
        at_once.get(type(message), inbox.put)(message)


def _warn(link: Link, text: str) -> None:
    if item_id := link.shared_status.item_id:
        link.send(m.Notice(item_id[0], text, is_warning=True))


def _mark(link: Link, stamp: int) -> None:
    link.drain_output()
    link.send(m.Mark(link.shared_status.item_id, stamp))


def _publish(link: Link, kind: str, content: dict[str, Any]) -> None:
    link.drain_output()
    link.send(m.Rich(link.shared_status.item_id, kind, content))


libraries.load_imported()  # The template imports this module last, so that its forks need not do this.
