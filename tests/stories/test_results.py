import copy
import pickle
import random

import pytest

import nbgpu


@pytest.mark.parametrize(
    "change",
    [
        lambda r: r.sort(),
        lambda r: r.reverse(),
        lambda r: r.append(1),
        lambda r: r.pop(),
        lambda r: r.__delitem__(0),
        lambda r: r.__setitem__(slice(0, 2), r[1::-1]),
        lambda r: random.Random(0).shuffle(r),
    ],
)
def test_the_members_refuse_a_list_that_was_reordered_or_resized(change):
    results = nbgpu.Results([5, 3, 4, 1, 2])
    change(results)
    for use in (lambda: results.errors, lambda: results.completed, results.retry, results.to_frame):
        with pytest.raises(nbgpu.Error, match="reordered or resized"):
            use()


def test_values_may_be_replaced_one_by_one():
    results = nbgpu.Results([0, 1, 2, 3])
    for index, value in enumerate(results):
        results[index] = value - 1
    assert results.completed == {0: -1, 1: 0, 2: 1, 3: 2}


def test_a_copy_is_independent():
    results = nbgpu.Results([1, 2])
    for other in (copy.copy(results), copy.deepcopy(results), pickle.loads(pickle.dumps(results))):
        other[0] = 9
        assert (other.completed, results) == ({0: 9, 1: 2}, [1, 2])


def test_stored_results_hold_no_code_and_can_be_retried_with_a_function(notebook):
    notebook.run("import pickle; SECRET = 'captured text'")
    notebook.run("%%gpu_map i in range(3) -o r --keep-going\nlen(SECRET) // i")
    notebook.run("data = pickle.dumps(r); back = pickle.loads(data)")
    assert notebook.value("b'captured text' in data, b'SECRET' in data, b'nbgpu._' in data") == (False,) * 3
    assert ".retry(fn)" in notebook.fail("back.retry()").message
    assert notebook.value("list(back.retry(lambda i: 'mended'))") == ["mended", 13, 6]


def test_stored_results_of_several_iterables_are_retried_with_their_arguments(notebook):
    notebook.run("import pickle; r = nbgpu.map(divmod, [7, 8], [0, 3], keep_going=True)")
    assert notebook.value("list(pickle.loads(pickle.dumps(r)).retry(max))") == [7, (2, 2)]
