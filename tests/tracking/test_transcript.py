from hypothesis import given
from hypothesis import strategies as st

from nbgpu._tracking.transcript import Transcript


@given(st.lists(st.text("ab\n", max_size=30)))
def test_both_ends_are_kept_however_the_text_comes(parts):
    transcript, whole = Transcript(20), "".join(parts)
    for part in parts:
        transcript.write(part)
    cut = f"{whole[:10]}\n[nbgpu: {len(whole) - 20:,} characters left out]\n{whole[-10:]}"
    assert transcript.read() == (whole if len(whole) <= 20 else cut)


def test_a_progress_bar_does_not_push_out_the_lines():
    transcript = Transcript(100)
    for epoch in range(3):
        for step in range(1000):
            transcript.write(f"\r{step}/999")
        transcript.write(f"\r\nepoch {epoch}\n")
    shown = [line.rstrip("\r").rpartition("\r")[2] for line in transcript.read().split("\n")]
    assert shown == ["999/999", "epoch 0", "999/999", "epoch 1", "999/999", "epoch 2", ""]
