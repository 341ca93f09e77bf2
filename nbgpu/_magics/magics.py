"""The five magics. Their docstrings are the help that `%%gpu_map?` shows."""

import functools
import weakref
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, ParamSpec, TypeVar

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import needs_local_scope, no_var_expand

from nbgpu._api.pool import workers_of
from nbgpu._api.results import Results
from nbgpu._calls import broadcast, resume, worker_pool
from nbgpu._calls.pool_options import PoolOptions
from nbgpu._calls.sources import Sources
from nbgpu._capture.work import Work
from nbgpu._code.body import Body, compile_body
from nbgpu._magics import showing
from nbgpu._magics.all_cell import all_cell
from nbgpu._magics.debug_item import debug_item
from nbgpu._magics.heading import evaluate_items
from nbgpu._magics.line import parse_debug, parse_map, parse_options, parse_pool
from nbgpu._magics.loop_cell import loop_cell
from nbgpu._magics.map_cell import map_cell, results_in
from nbgpu._magics.options import GPU_ALL, GPU_SETUP, GRAMMARS
from nbgpu._util.errors import OptionError
from nbgpu._util.frames import without_own_frames
from nbgpu._util.libraries import private_of

P = ParamSpec("P")
T = TypeVar("T")


def _as_magic(method: Callable[P, T]) -> Callable[P, T]:
    """Give `method` its line unexpanded, and its errors the look of a magic's."""

    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return method(*args, **kwargs)
        except OptionError as error:
            if hasattr(error, "__notes__"):  # An item raised it, so the line is not at fault.
                raise
            raise UsageError(str(error)) from None

    magic: Callable[P, T] = no_var_expand(without_own_frames(call))
    return magic


class GpuMagics:
    """The magics of one shell. Each public method but `register` is the magic of its name."""

    def __init__(self, shell: InteractiveShell) -> None:
        self.shell = shell
        self._unnamed: tuple[object, str | None, weakref.ref[Results]] | None = None  # the last map's

    def register(self) -> None:
        # Not with `@cell_magic`, which in IPython 7 adds two frames to every traceback.
        for grammar in GRAMMARS:
            name, kind = grammar.magic.lstrip("%"), "cell" if grammar.magic.startswith("%%") else "line"
            self.shell.register_magic_function(getattr(self, name), kind, name)

    @_as_magic
    def gpu_map(self, line: str, cell: str) -> object:
        """Run a loop's passes side by side on all GPUs.

        Form::

            %%gpu_map [options]
            %%gpu_map [options] [for] TARGET in EXPR[:] [options]

        Example of the first form, which takes a cell as it is::

            %%gpu_map
            scores = []
            for lr in (0.1, 0.01):
                scores.append(train(lr))

        The work of each outermost `for` loop runs in the workers, and its bookkeeping here,
        in order. The notebook ends as the plain cell would leave it, but for random numbers.
        Where passes depend on each other, the loop runs here, and a line says why.

        The second form runs the cell once for each item, and gives the values back::

            %%gpu_map j in range(4) -o results
            X.to(nbgpu.device()) ** j

        TARGET and EXPR are those of a `for` loop. An item's value is the cell's last
        expression, or what it returns. The values come back in order, as a list
        (nbgpu.Results), which is the cell's output unless -o names it. A cell that only
        prints or plots, or ends in `;`, shows no table; nbgpu.last() has its values.

        Each item runs in a worker that sees one GPU, so "cuda" means that GPU. It gets
        its own copy of the variables, functions and classes that it uses: no other item
        sees its changes, and the notebook sees none. When an item raises, no new item
        starts, finished values are kept, and the error is raised here.

        Options::

            -o, --out NAME    Bind the results to NAME, also after an error.
            --pool NAME       Use this nbgpu.Pool, not the default one.
            --keep-going      Run every item and raise nothing; failures are in .errors.
            --retries N       Run a failed item up to N more times.
            --timeout S       Allow each item S seconds.
            --resume          Run only what the cell's last run, or the checkpoint, lacks.
            --checkpoint DIR  Save each result in DIR as it comes; a later run reuses it.
            --to cpu|cuda     Where CUDA results land. Default: the GPU, if they fit.
            --seed N|off      Derive the items' random streams from N, not from the
                              notebook's generators; off seeds each worker once.
            --share NAME,...  Promise that items only read these variables. They are not
                              copied for the worker on this GPU, nor checked between items.
            --isolate         Run each item in a process of its own.
            --background      Second form: give an nbgpu.Job at once; .result() has the values.
            -q, --quiet       Show no progress and no output of the workers.
            --strict          First form: raise an error in place of running the loop here.
            --copy NAME,...   First form: every pass starts from these variables' present
                              values, and its changes to them are dropped.
            --explain         First form: show where each line would run, and run nothing.

        In an option's value, {expr} and $name are expanded; {{, }} and $$ stand for
        themselves. EXPR is plain Python. Options are never abbreviated.

        See also %%gpu_setup, %%gpu_all, %gpu_pool, %gpu_debug, nbgpu.map and nbgpu.log.
        """
        namespace = self.shell.user_ns
        parsed = parse_map(line, namespace)
        if isinstance(parsed, dict):
            value = loop_cell(cell, self.shell, self._cell_id("%%gpu_map"), **parsed)
            if showing.ends_in_semicolon(cell):
                showing.hide(value, self.shell)
            return value
        out = parsed.options.pop("out", None)
        values: Results = Results()
        unnamed = self._note_run((parsed.target, cell.strip()), values if out is None else None)
        if out is not None and "resume" not in parsed.options:
            resume.supersede(results_in(namespace, out), values, namespace, out)
        body = self._compile(cell, parsed.target)
        sources = Sources(parsed.items, parsed.expression, namespace)
        items = functools.partial(self._items, parsed.expression, parsed.items)
        shown = map_cell(body, items, sources, values, namespace, unnamed, out=out, **parsed.options)
        if not out and shown is values and not values.errors:
            showing.hide_needless_table(values, body, self.shell)
        return None if out else shown

    @_as_magic
    def gpu_setup(self, line: str, cell: str) -> None:
        """Run the cell once in every worker, and keep its names there for later cells.

        Form::

            %%gpu_setup [--pool NAME]

        Example::

            %%gpu_setup
            model = load_model().to(nbgpu.device())

        and then, in another cell::

            %%gpu_map batch in batches -o outputs
            model(batch.to(nbgpu.device()))

        Items see these very objects, not copies, and such a name hides the notebook's.
        What the cell only reads is copied from the notebook, as for an item.

        Setup cells add up. A worker that replaces a dead one, and an --isolate process,
        replay them as they ran. `%gpu_pool restart` runs the last version of each, in its
        place. One that failed is not kept. `%gpu_pool stop` forgets them all.

        Options::

            --pool NAME  Use this nbgpu.Pool, not the default one.
        """
        namespace = self.shell.user_ns
        options = parse_options(GPU_SETUP, line, namespace)
        body, workers = self._compile(cell), workers_of(options.get("pool"))
        broadcast.setup(
            workers.engine(), Work.of_body(body, namespace), body.source.strip(), self._cell_id("%%gpu_setup")
        )

    @_as_magic
    def gpu_all(self, line: str, cell: str) -> object:
        """Run the cell in all workers at the same time, and get one value from each.

        Form::

            %%gpu_all [-o NAME] [--on 0,2] [--distributed] [--to cpu|cuda] [--timeout S] [--pool NAME]

        Example::

            %%gpu_all --distributed -o sums
            total = torch.ones(1, device=nbgpu.device())
            torch.distributed.all_reduce(total)
            total.item()

        The names that the cell binds stay in each worker, beside those of %%gpu_setup.
        Unlike a setup cell it is never run again for you, so a worker that replaces a
        dead one lacks them. nbgpu.worker().index tells the workers apart.

        Options::

            -o, --out NAME  Bind the values to NAME. Without it they are the cell's output.
            --on 0,2        Run only in these workers.
            --distributed   Make torch.distributed ready, with one rank per worker. The
                            group lasts until a restart. If a rank fails, all are stopped.
            --to cpu|cuda   Where CUDA results land. Default: the GPU, if they fit.
            --timeout S     Allow each worker S seconds.
            --pool NAME     Use this nbgpu.Pool, not the default one.
        """
        namespace = self.shell.user_ns
        options = parse_options(GPU_ALL, line, namespace)
        body = self._compile(cell)
        values = all_cell(body, namespace, **options)
        # Like any cell, one that ends in a statement or a print() shows no value.
        if "out" in options or all(value is None for value in values):
            return None
        showing.hide_needless_table(values, body, self.shell)
        return values

    @needs_local_scope
    @_as_magic
    def gpu_pool(self, line: str, local_ns: dict[str, Any] | None = None) -> object:
        """Show, start, restart or stop the default pool of workers, or check this machine.

        Form::

            %gpu_pool [status|start|restart|stop|check] [options]

        Example::

            %gpu_pool --gpus 0,2 --per-gpu 4 --env CACHE_DIR=cache/{worker}

        You need not call it: the pool starts on first use, with one worker per GPU, or
        with CPU workers where there is no GPU. It adds workers to a GPU while that helps,
        unless you give -n or --per-gpu, or use %%gpu_setup or %%gpu_all.

        Actions::

            status   Show the workers. This is what a bare %gpu_pool does.
            start    Start the pool, and wait for it. Options alone mean start: the same
                     options change nothing, and others restart the pool.
            restart  Replace every worker, and run the %%gpu_setup cells again.
            stop     End the workers, free their GPU memory and forget the setup cells.
            check    Try this machine's GPUs with other workers, and print what was found.

        Options::

            -n N                 The number of workers, spread over the GPUs.
            --gpus 0,2|all|none  The GPUs to use, as the notebook numbers them; none for the CPU.
            --per-gpu K|auto     Workers on each GPU. auto adds them even after %%gpu_setup.
            --gpus-per-worker K  GPUs in each worker, for a model that needs several.
            --env KEY=VALUE      Set a variable in the workers before they import anything.
                                 {worker} is the worker's index. May be repeated.
            --ray ADDRESS        Run the workers on this Ray cluster.

        In an option's value, {expr} and $name are expanded.
        """
        action, options = parse_pool(line, self._names(local_ns))
        if action == "check":
            from nbgpu._check.runner import check  # Most calls need not pay for this import.

            check()
            return None
        if action == "stop":
            worker_pool.stop_default()
            return None
        pool = worker_pool.running_default()
        before = pool and pool.options
        if action != "status":
            pool = worker_pool.default(PoolOptions.of(**options) if options else None)
            if action == "restart" and pool.options == before:  # Other options have restarted it already.
                pool.restart()
            pool.wait_ready()
        if pool is None:
            print("No workers are running. They start on first use, or with %gpu_pool start.")
            return None
        return pool.status()

    @needs_local_scope
    @_as_magic
    def gpu_debug(self, line: str, local_ns: dict[str, Any] | None = None) -> None:
        """Run a failed item of the last map again, and open the debugger where it raises.

        Form::

            %gpu_debug [INDEX]

        Example::

            %gpu_debug 3

        INDEX is the item's place in the results; without it, the first failed item runs.
        The debugger runs in the worker, with the item's variables and its GPU. Type
        `p name` to see a value, `u` and `d` to move among the frames, and `q` to leave.
        """
        debug_item(parse_debug(line, self._names(local_ns)))

    def _compile(self, cell: str, target: str | None = None) -> Body:
        if not cell.strip():
            raise UsageError("The cell is empty. Put the code to run on the lines below the magic.")
        return compile_body(cell, target, self.shell.transform_cell)

    def _items(self, expression: str, code: CodeType) -> Any:
        items = evaluate_items(expression, code, self.shell.user_global_ns, self.shell.user_ns)
        if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
            hint = f" Did you mean range({expression})?" if isinstance(items, int) else ""
            raise UsageError(f"`{expression}` has no items: its type is {type(items).__name__}.{hint}")
        return items

    def _names(self, local_ns: dict[str, Any] | None) -> dict[str, Any]:
        """What a line magic's options can refer to, inside a function too."""
        return {**self.shell.user_ns, **(local_ns or {})}

    def _note_run(self, code: object, unnamed: Results | None) -> Results | None:
        """Note a map, and its results if they get no name. Gives such results of the same cell's last run."""
        cell_id, earlier = self._cell_id("%%gpu_map"), self._unnamed
        self._unnamed = None if unnamed is None else (code, cell_id, weakref.ref(unnamed))
        if earlier is None or (earlier[0] != code and (cell_id is None or earlier[1] != cell_id)):
            return None
        values = earlier[2]()
        return Results() if values is None else values

    def _cell_id(self, magic: str) -> str | None:
        """The front end's id of the running cell, if that itself has this magic."""
        history = self.shell.history_manager
        # One cell may run many setup cells, with `%run other.ipynb`; they must not replace each other.
        if history is None or magic not in history.input_hist_raw[-1]:
            return None
        request = private_of("ZMQInteractiveShell", self.shell, "parent_header") or {}
        metadata = request.get("metadata") or {}
        cell_id: str | None = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
        return cell_id
