import pytest

from nbgpu._devices.cuda import checksum

torch = pytest.importorskip("torch")

CHANGES = [
    "x[-1] += 1",
    "x[0] ^= -(1 << 63)",
    "x[:2] ^= -(1 << 63)",
    "x[0] += 1; x[1] -= 1",
    "x[[0, 2]] = x[[2, 0]]",
    "x[:] = x.roll(8)",
    "x.zero_()",
]


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(checksum, "_WORDS", 8)
    return [torch.arange(1, size + 1) for size in (3, 5, 0, 32, 3, 21)]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("changed", [1, 3, 5])
def test_a_change_shows_in_its_own_window_and_in_no_other(windows, change, changed):
    before = checksum.checksums_by_torch(windows)
    exec(change, {"x": windows[changed]})
    after = checksum.checksums_by_torch(windows)
    assert [slot for slot in range(len(windows)) if before[slot] != after[slot]] == [changed]


def test_a_sum_does_not_depend_on_the_other_windows(windows):
    assert checksum.checksums_by_torch(windows) == [
        checksum.checksums_by_torch([each])[0] for each in windows
    ]
