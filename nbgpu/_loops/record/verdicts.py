"""Judges a change that a pass has made to its copy, and that no contract allows."""

import collections
import enum
import sys

from nbgpu._environment.generator_objects import is_generator_class
from nbgpu._libraries.sklearn import is_estimator
from nbgpu._objects import traits
from nbgpu._objects.ledger import CONTENT, ELEMENTS, Node, label
from nbgpu._objects.leniency import is_cache, is_from_a_library
from nbgpu._objects.parts import is_network_class
from nbgpu._util.torch_internals import MODULE_TABLES

_CONTAINERS = (dict, list, tuple, set, collections.OrderedDict, collections.defaultdict, collections.deque)
_OF_NETWORKS = (*MODULE_TABLES, "training")
# Libraries fill these as they are used, and no result depends on whether they have.
_LAZY = ("_supports_", "_logged", "_iterator")


class Verdict(enum.Enum):
    """What follows from a change: nothing, a warning, or a refusal. Each value says for which changes."""

    FINE = "a cache or a counter"
    DOUBT = "something else in a library's object"
    REFUSED = "state that the next pass would have started from"


def judge(node: Node, aspect: str) -> Verdict:
    """The verdict on a change to one aspect of an object: an attribute, `ELEMENTS` or `CONTENT`."""
    lineage = list(node.lineage())
    ways = list(zip(lineage, [aspect, *(each.selector for each in lineage)], strict=False))
    if any(is_generator_class(type(each.value)) or _is_harmless(each.value, way) for each, way in ways):
        return Verdict.FINE
    if type(node.value) in traits.BARS:
        return Verdict.DOUBT
    # A change in a container counts against the nearest object that is none, and its attribute.
    owners = ((each.value, way) for each, way in ways if type(each.value) not in _CONTAINERS)
    owner, name = next(owners, (0, 0))
    is_data = aspect == CONTENT or hasattr(type(owner), "shape")
    is_state = is_network_class(type(owner)) and (name in _OF_NETWORKS or str(name).endswith("_hooks"))
    is_trained = any(is_estimator(each.value) or _is_optimizer(each.value) for each in lineage)
    if is_data or is_state or is_trained or not is_from_a_library(type(owner)):
        return Verdict.REFUSED
    return Verdict.DOUBT


def described(node: Node, aspect: str) -> str:
    """The changed part as code, such as `net.head.training`."""
    path = [each.selector for each in node.lineage()][::-1]
    path[0] = path[0].rstrip(":").replace(":", ".") if isinstance(path[0], str) else path[0]
    return label(path if aspect in (CONTENT, ELEMENTS) else [*path, aspect])


def _is_harmless(owner: object, name: object) -> bool:
    """Whether the attribute is a cache in a library's object."""
    if not isinstance(name, str) or not is_from_a_library(type(owner)) or name in ("grad", "requires_grad"):
        return False
    return name != "__class__" and (name.startswith(_LAZY) or is_cache(owner, name))


def _is_optimizer(value: object) -> bool:
    optim = sys.modules.get("torch.optim")
    return optim is not None and issubclass(type(value), (optim.Optimizer, optim.lr_scheduler.LRScheduler))
