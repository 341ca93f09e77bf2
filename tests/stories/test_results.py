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


def test_truth_values_may_be_overwritten_in_turn():
    results = nbgpu.Results([True, False])
    for index, value in enumerate(results):
        results[index] = not value
    assert results.completed == {0: False, 1: True}


def test_a_running_jobs_results_cannot_be_sorted_and_so_lose_nothing(notebook, marks):
    notebook.run("job = nbgpu.map(lambda i: until('go') or i, range(3), background=True)")
    assert "still being filled" in notebook.fail("job.results.sort()").message
    marks.set("go")
    assert notebook.value("job.result().completed") == {0: 0, 1: 1, 2: 2}


def test_stored_results_hold_each_slice_once_and_torch_loads_them(notebook):
    notebook.run("""
import pickle, torch
X = torch.randn(4000, 50)
r = nbgpu.map(lambda batch: {"sum": batch[0].sum()}, zip(X.split(200), range(20)))
torch.save(r, "r.pt")
back = torch.load("r.pt", weights_only=True)""")
    assert notebook.value("len(pickle.dumps(r)) < 1.1 * X.nbytes, back == r") == (True, True)
    assert notebook.value("torch.equal(back.to_frame().item[3][0], X[600:800])")
