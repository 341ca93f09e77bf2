"""MLflow's servers, its experiment, and the runs that are open."""

import atexit
import os
import sys
from typing import Any

from nbgpu._environment.settings.adapter import Adapter, Settings, register
from nbgpu._files.library_files import OWNERS
from nbgpu._objects import traits

_VARIABLES = {"tracking_uri": "MLFLOW_TRACKING_URI", "registry_uri": "MLFLOW_REGISTRY_URI"}


@register
class Mlflow(Adapter):
    """A worker borrows the notebook's runs: it neither starts nor ends them, so the server is not asked."""

    name = "mlflow"

    @classmethod
    def suits(cls, module: object) -> bool:
        return hasattr(module, "start_run")  # The package for tracing alone has no runs.

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._fluent: Any = sys.modules["mlflow.tracking.fluent"]
        self._homes = {
            "tracking_uri": sys.modules["mlflow.tracking._tracking_service.utils"],
            "registry_uri": sys.modules["mlflow.tracking._model_registry.utils"],
        }
        self._borrowed: set[str] = set()

    def read(self) -> Settings:
        uris = {name: getattr(home, f"_{name}") for name, home in self._homes.items()}
        uris["tracking_uri"] = uris["tracking_uri"] or os.environ.get(_VARIABLES["tracking_uri"])
        # The runs come first, so that one is ended on the server where it was started.
        return {"active_run": tuple(self._stack()), **uris, "experiment": self._fluent._active_experiment_id}

    def write(self, name: str, value: Any) -> None:
        if name == "active_run":
            self._set_runs(value)
        elif name == "experiment":
            self._fluent._active_experiment_id = value
        else:
            self._set_uri(name, value)

    def _stack(self) -> list[Any]:
        stack = self._fluent._active_run_stack
        return stack if isinstance(stack, list) else stack.get()  # one for each thread, from MLflow 2.18 on

    def _set_uri(self, name: str, uri: str | None) -> None:
        """Set it without its environment variable, which would pass for a change by the user's code."""
        variable = _VARIABLES[name]
        before = os.environ.get(variable)
        getattr(self.module, f"set_{name}")(uri)
        os.environ.pop(variable, None)
        if before is not None:
            os.environ[variable] = before

    def _set_runs(self, runs: tuple[Any, ...]) -> None:
        """End the runs that an item has left open, and put these in their place."""
        stack, wanted = self._stack(), {run.info.run_id for run in runs}
        started_here = {run.info.run_id for run in stack} - self._borrowed
        try:
            while stack:
                if stack[-1].info.run_id in started_here - wanted:
                    self.module.end_run()
                else:
                    stack.pop()
        finally:
            stack[:] = runs
            self._borrowed = wanted - started_here
            # MLflow ends the open run as the process exits. The handler that is registered last runs first.
            atexit.unregister(self._give_back)
            atexit.register(self._give_back)

    def _give_back(self) -> None:
        stack = self._stack()
        stack[:] = [run for run in stack if run.info.run_id not in self._borrowed]


traits.TRACKER_MODULES.add("mlflow")
traits.WRITERS.include("mlflow", "MlflowClient ActiveRun")
OWNERS.add("mlflow")
