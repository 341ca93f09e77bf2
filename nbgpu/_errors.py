"""nbgpu's own exceptions. They name `nbgpu` as their module, so stored ones survive a change of layout."""


class Error(Exception):
    """Base class of every error that nbgpu itself raises."""

    __module__ = "nbgpu"


class RemoteError(Error):
    """Stands for an item's exception that cannot, or must not, be raised as itself in the notebook."""

    __module__ = "nbgpu"


class WorkerDied(Error):
    """A worker process ended while it ran this item, or could not start."""

    __module__ = "nbgpu"


class ItemTimeout(Error):
    """An item ran for longer than its `timeout`."""

    __module__ = "nbgpu"


class TransferError(Error):
    """A value cannot travel between the notebook and a worker."""

    __module__ = "nbgpu"


class Warning(UserWarning):
    """Category of nbgpu's warnings, for `warnings.filterwarnings`."""

    __module__ = "nbgpu"
