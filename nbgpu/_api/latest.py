"""The results of the latest call, for `nbgpu.last` and %gpu_debug."""

from nbgpu._api.results import Results

_latest: Results | None = None
_latest_map: Results | None = None


def last() -> Results | None:
    """The latest `Results`, also after an error or an interrupt. None before the first call."""
    return _latest


def last_map() -> Results | None:
    return _latest_map


def remember(results: Results) -> None:
    global _latest, _latest_map
    _latest = results
    if results._origin is not None:
        _latest_map = results
