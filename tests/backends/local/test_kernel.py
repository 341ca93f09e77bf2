import sys

import pytest

from tests.backends.local.puppet import Puppet

PRELOAD = ("nbgpu._worker.kernel",)
START = "from nbgpu._worker.kernel import start_kernel; shell = start_kernel(link.folder)\n"


@pytest.fixture(params=[(), PRELOAD][: 1 + (sys.platform == "linux")], ids=len)
def puppet(request, new_launcher, tmp_path):
    startup = tmp_path / "profile_default" / "startup"
    startup.mkdir(parents=True)
    (startup / "00.py").write_text("mine = 1")
    (startup.parent / "ipython_config.py").write_text("c.InteractiveShellApp.exec_lines = ['mine = 2']")
    env = {"IPYTHONDIR": str(tmp_path), "PYTHONSTARTUP": str(startup / "00.py")}
    return Puppet(new_launcher(*request.param, **env))


def test_the_kernel_runs_magics_and_shell_commands_and_prints_nothing_else(puppet):
    code = """
shell.run_cell("%env COLOUR=red\\n!echo hello\\nkind = type(get_ipython().kernel).__name__")
send(shell.user_ns["kind"])
"""
    assert puppet.ask(START + code) == "IPythonKernel"
    assert puppet.printed().split() == ["env:", "COLOUR=red", "hello"]
    assert puppet.printed("stderr") == ""


def test_the_kernel_leaves_the_process_and_the_users_profile_alone(puppet, tmp_path):
    files = sorted(tmp_path.rglob("*"))
    state = "(list(sys.path), sys.stdout, signal.getsignal(signal.SIGINT), os.environ['IPYTHONDIR'])"
    code = f"""
import nbgpu._worker.kernel
before = {state}
{START}
send((before == {state}, "mine" in shell.user_ns))
"""
    assert puppet.ask(code) == (True, False)
    assert sorted(tmp_path.rglob("*")) == files
