"""Runs calls on a pool's workers. Each pool has one thread that owns its state; the others post to it.

A call goes through the folder like this:

1. The caller's thread makes a `Call` (`call.py`), and hands it to `Engine.submit` (`engine.py`), which only
   posts it to the engine's thread.
2. There the `Dispatcher` (`dispatcher.py`) opens it in the `Scheduler` (`scheduler.py`), and sends a `Batch`
   for each `Run` that the scheduler gives back.
3. Each worker has a thread that reads it. In that thread its `WorkerHandle` (`worker_handle.py`) unpickles
   the results, and posts them to the engine's thread.
4. `outcomes.py` gives each value to the call's `Sink`, and tells the scheduler of each success and failure.
   `hints.py` adds advice to the errors.
5. When the scheduler says `End`, the dispatcher ends the call, which wakes the caller.

For example, `nbgpu.map(f, "abc")` on two idle workers, of which the second is quicker:

    event                        the scheduler's instructions
    the call is submitted        Run(worker 0, [0]), Run(worker 1, [1])
    worker 1 reports item 1      Run(worker 1, [2])
    worker 0 reports item 0      none
    worker 1 reports item 2      End

Beside that path:

- `worker_set.py` keeps a worker in each slot, and has each new one replay the setup steps, which `lasting.py`
  records.
- `stopping.py` interrupts workers, times items out and kills, by the deadlines in `timers.py`.
- `verification.py` has the workers check the variables of `share` before a call ends.
- `autoscaler.py` changes the number of workers in a pool that grows. `tuner.py` decides by what `spell.py`
  has measured, `room.py` bounds it by memory, and `crowding.py` tells which failures neighbours may cause.
  `outlook.py` says how many start while a pool's first call is being prepared.

A new rule about which item runs where is a field of the scheduler's `Policy`. A new message from workers gets
a case in `Dispatcher.on_message`. A new way to consume results is a `Sink`, and needs no change here.
"""
