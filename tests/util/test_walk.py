import gc

import pytest

from nbgpu._util.walk import PathWalk, Walk


def elements(value):
    return value if type(value) is list else ()


def chain(length):
    links = [[] for _ in range(length)]
    for link, following in zip(links, links[1:], strict=False):
        link.append(following)
    return links


def test_each_object_is_visited_once_and_the_nearest_first():
    far, near = [1, "text"], []
    middle = [far, near]
    root = [middle, near, None]
    far.append(root)
    walk = Walk([root, root], elements)
    assert list(map(id, walk)) == list(map(id, [root, middle, near, far]))
    assert not walk.is_cut_short
    assert list(map(id, walk.trail(far))) == list(map(id, [root, middle, far]))
    assert walk.holder(near) is root and walk.holder(root) is None


def test_what_is_skipped_is_not_looked_into():
    links = chain(4)
    walk = Walk(links[:1], elements, skip={id(links[2])})
    assert list(walk.finish()) == [id(links[0]), id(links[1])]
    assert not walk.is_cut_short


@pytest.mark.parametrize(
    ("limit", "count", "is_cut_short"),
    [({"most": 3}, 3, True), ({"most": 4}, 4, False), ({"deepest": 2}, 3, True), ({"deepest": 3}, 4, False)],
)
def test_a_limit_tells_only_if_it_has_hidden_something(limit, count, is_cut_short):
    walk = Walk(chain(4)[:1], elements, **limit)
    assert (len(walk.finish()), walk.is_cut_short) == (count, is_cut_short)


@pytest.mark.parametrize(("widest", "is_cut_short"), [(2, True), (3, False)])
def test_only_the_first_parts_of_a_wide_object_are_taken(widest, is_cut_short):
    walk = Walk([[[], [], []]], elements, widest=widest)
    assert (len(walk.finish()), walk.is_cut_short) == (1 + widest, is_cut_short)


def test_a_walk_goes_no_further_than_its_caller():
    links = chain(100)
    walk = Walk(links[:1], gc.get_referents)
    assert any(each is links[2] for each in walk)
    assert len(walk.found) == 3


def test_a_path_walk_knows_the_first_selector_of_each_object():
    shared = []
    root = [1, [shared], shared, shared]
    walk = PathWalk([("root", root), ("again", root)], enumerate)
    assert list(map(id, walk)) == list(map(id, [root, root[1], shared]))
    assert list(map(walk.selector, walk.trail(shared))) == ["root", 2]


@pytest.mark.parametrize(("deepest", "count", "is_cut_short"), [(2, 3, True), (3, 4, False)])
def test_a_path_walk_has_the_same_limits(deepest, count, is_cut_short):
    walk = PathWalk([("root", chain(4)[0])], enumerate, deepest=deepest)
    assert (len(walk.finish()), walk.is_cut_short) == (count, is_cut_short)


def test_no_depth_exhausts_the_stack():
    assert len(Walk(chain(10_000)[:1], elements).finish()) == 10_000
