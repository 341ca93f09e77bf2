"""Which screen a call gets, for each of IPython's display publishers."""

from types import SimpleNamespace

import ipykernel.iostream  # noqa: F401  # Every kernel has imported it.
import pytest
from ipykernel.zmqshell import ZMQDisplayPublisher
from IPython.core.displaypub import CapturingDisplayPublisher, DisplayPublisher
from jupyter_client.session import Session

import nbgpu
from nbgpu._display import screens
from nbgpu._display.cell import Cell
from nbgpu._display.inbox import Display
from nbgpu._display.terminal import Terminal


@pytest.fixture
def screen_for(monkeypatch):
    def choose(publisher):
        monkeypatch.setattr(screens, "current_shell", lambda: SimpleNamespace(display_pub=publisher))
        return screens.current_screen()

    return choose


def test_a_kernel_gets_a_cell_and_any_other_shell_a_terminal(screen_for):
    assert type(screen_for(ZMQDisplayPublisher(session=Session()))) is Cell
    assert type(screen_for(DisplayPublisher())) is Terminal


def test_a_capture_gets_the_rich_output(screen_for):
    publisher = CapturingDisplayPublisher()
    screen_for(publisher).show(Display("[item 0]", {"data": {"text/html": "<b>1</b>"}, "metadata": {}}))
    assert [output["data"] for output in publisher.outputs] == [{"text/html": "<b>1</b>"}]


@pytest.mark.parametrize(
    ("kind", "name"), [("ZMQDisplayPublisher", "session"), ("CapturingDisplayPublisher", "outputs")]
)
def test_a_publisher_with_a_renamed_attribute_is_refused(screen_for, kind, name):
    with pytest.raises(nbgpu.Error, match=f"it has no `{name}`"):
        screen_for(type(kind, (), {})())
