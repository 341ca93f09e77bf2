"""Nothing outlives the process that started the workers, however it ends."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.backends.local.puppet import ROOT
from tests.kernel import is_running, wait_until

OWNER = '''
import os, signal, sys
from nbgpu._backends.local.launcher import Launcher
from tests.backends.local.puppet import ENTRY, Puppet

signal.signal(signal.SIGINT, lambda *_: None)
launcher = Launcher(os.environ, entry=ENTRY, preload=sys.argv[1:])
puppet = Puppet(launcher)
print(puppet.ask("""
import subprocess
from nbgpu._worker.kernel import start_kernel
start_kernel(link.folder)
signal.signal(signal.SIGINT, lambda *_: os._exit(9))
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
send(link.folder)
sum(iter(int, 1))  # C code that never lets go of the GIL
"""), flush=True)
for line in sys.stdin:
    exec(line)
'''

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs Unix signals or fork")


@pytest.fixture(params=["", "nbgpu._worker.kernel"][: 1 + (sys.platform == "linux")])
def owner(request):
    command = [sys.executable, "-c", OWNER, *request.param.split()]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True, **options) as owner:
        try:
            owner.folder = owner.stdout.readline().strip()
            assert os.listdir(owner.folder)
            owner.family = psutil.Process(owner.pid).children(recursive=True)
            assert len(owner.family) >= 3
            yield owner
        finally:
            owner.kill()


def ask(owner, expression):
    owner.stdin.write(f"print({expression}, flush=True)\n")
    return owner.stdout.readline().strip()


def wait_until_nothing_is_left(owner):
    wait_until(lambda: not any(map(is_running, owner.family)) and not os.path.exists(owner.folder))


def test_nothing_is_left_after_a_kill(owner):
    owner.kill()
    wait_until_nothing_is_left(owner)


def test_nothing_is_left_after_an_exit(owner):
    owner.stdin.close()
    assert owner.wait() == 0
    wait_until_nothing_is_left(owner)


@posix_only
def test_a_fork_of_the_owner_keeps_no_worker_alive(owner):
    fork = int(ask(owner, "(libc := __import__('ctypes').PyDLL(None)).fork() or libc.pause()"))
    try:
        owner.kill()
        wait_until_nothing_is_left(owner)
    finally:
        os.kill(fork, signal.SIGKILL)


@posix_only
def test_a_signal_to_the_owners_group_reaches_no_worker(owner):
    os.killpg(owner.pid, signal.SIGINT)
    assert all(os.getpgid(process.pid) != owner.pid for process in owner.family)
    assert ask(owner, "launcher.alive, puppet.end().cause") == "True was killed by SIGKILL"


@pytest.mark.skipif(sys.platform != "linux", reason="needs the signal on a parent's death")
@pytest.mark.parametrize("victim", ["guard", "template"])
def test_the_loss_of_a_helper_process_ends_the_workers(owner, victim):
    (guard,) = psutil.Process(owner.pid).children()
    (guard if victim == "guard" else guard.children()[0]).kill()
    assert ask(owner, "puppet.wait().cause") == "was lost: its launcher was killed by SIGKILL"
    assert ask(owner, "launcher.alive, Puppet(launcher).wait().cause[:8]") == "False was lost"
    wait_until_nothing_is_left(owner)
