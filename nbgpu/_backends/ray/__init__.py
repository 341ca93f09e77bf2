"""Workers on a Ray cluster. Each is an ordinary local worker, which a Ray actor hosts on its node.

So interrupts, the journal and the guard work as on one machine, and a worker's crash leaves its actor alive.

    notebook                               node
    engine -> RayWorker -> HostProxy ----> Host -> LocalBackend -> worker
                           host_proxy.py   host.py

`backend.py` opens a pool: `connection.py` joins the cluster, and `reservation.py` reserves its GPUs or CPUs.
Then each slot gets an actor.

For example, a plan with a large array in it:

1. `store.py` pickles the plan, and puts the array's shared memory into Ray's object store, once for all
   workers.
2. The proxy sends the actor a `Send` with the pickle and the array's reference. Before it go any of the
   user's modules that have changed, which `sources.py` finds.
3. The actor copies the array into shared memory on its node, and passes the plan to its worker.
4. The worker's messages and output gather in the actor, from which the proxy's listening thread fetches them.

`wire.py` has those commands and events. A new command needs a class there, a case in `Host.tell`, and one in
`HostProxy._prepare`.
"""
