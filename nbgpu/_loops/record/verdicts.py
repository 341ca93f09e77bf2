"""Tells which changes to the notebook's objects do not count, and describes those that do."""

from nbgpu._environment.generator_objects import is_generator_class
from nbgpu._objects.ledger import CONTENT, ELEMENTS, Node, label
from nbgpu._objects.leniency import is_vouched_cache
from nbgpu._objects.parts import is_network_class, is_tensor
from nbgpu._util.torch_internals import BUFFERS


def is_harmless(node: Node, aspect: str) -> bool:
    """Whether a change lies in a random generator, or in a cache that its library's file vouches for.

    `aspect` is what has changed in the object: an attribute, `ELEMENTS` or `CONTENT`.
    """
    way: object = aspect
    for each in node.lineage():
        if is_generator_class(type(each.value)) or (type(way) is str and is_vouched_cache(each.value, way)):
            return True
        way = each.selector
    return False


def variable_of(node: Node) -> str:
    """The name of the variable that holds an object."""
    return str(list(node.lineage())[-1].selector)


def described(node: Node, aspect: str) -> str:
    """The changed part as code, such as `net.head.training`."""
    path = [each.selector for each in node.lineage()][::-1]
    path[0] = path[0].rstrip(":").replace(":", ".") if isinstance(path[0], str) else path[0]
    return label(path if aspect in (CONTENT, ELEMENTS) else [*path, aspect])


def is_training_statistic(node: Node) -> bool:
    """Whether it is a buffer of a torch module in training mode, as a batch norm's running mean is."""
    table = node.parent
    if table is None or table.selector != BUFFERS or table.parent is None:
        return False
    return bool(vars(table.parent.value).get("training"))


def is_table_of_hooks(node: Node) -> bool:
    """Whether torch keeps hooks in it. Their keys are counted in each process, so no other can take them."""
    owner = node.parent and node.parent.value
    return (is_network_class(type(owner)) or is_tensor(owner)) and "hooks" in str(node.selector)
