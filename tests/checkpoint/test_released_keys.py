import pickle
from pathlib import Path

from nbgpu._checkpoint.keys import keys_of


def test_results_as_an_item_keep_their_key():
    results = pickle.loads((Path(__file__).parent / "samples" / "results-1.pkl").read_bytes())
    results.history()
    assert keys_of([results])[0] == ["691e1fc95ffc66c48fd418494e15b19e-0"]
