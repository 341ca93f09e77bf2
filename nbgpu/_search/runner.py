"""The runner of a search's items."""

from typing import Any

from nbgpu._protocol.runners import Runner, Scope


class TrialRunner(Runner):
    """Calls the objective with a stand-in for the notebook's trial. The item is only its index."""

    style = "trial"
    write_back_advice = "Keep the value with trial.set_user_attr."

    def run(self, scope: Scope, index: int, item: Any, *, is_last: bool) -> object:
        from nbgpu._search.remote_trial import run_trial  # It imports Optuna, which takes time and may fail.

        return run_trial(scope.function, index)
