import os
import pickle
import socket
import subprocess
import sys
import venv

import pytest

from nbgpu._backends.local.launcher import Launcher
from nbgpu._backends.local.windows import system
from tests.backends.local.puppet import ENTRY, PATIENCE, ROOT, Puppet


def test_a_stranger_who_connects_first_is_turned_away_unread(monkeypatch):
    connect = socket.create_connection
    strangers = []

    def connect_second(address, timeout):
        strangers.append(connect(address, timeout))
        strangers[0].sendall(pickle.dumps("from a stranger"))
        return connect(address, timeout)

    monkeypatch.setattr(socket, "create_connection", connect_second)
    ours, theirs = system.socket_pair()
    with ours, theirs, strangers[0]:
        theirs.sendall(b"!")
        assert ours.recv(100) == b"!"
        with pytest.raises(ConnectionRefusedError):
            connect(ours.getsockname())


def test_a_workers_kernel_opens_no_port():
    launcher = Launcher(os.environ, entry=ENTRY)
    code = """
import gc, zmq
from nbgpu._worker.kernel import start_kernel
start_kernel(link.folder)
send({s.last_endpoint.partition(b":")[0] for s in gc.get_objects() if isinstance(s, zmq.Socket)})
"""
    try:
        assert Puppet(launcher).ask(code) - {b""} == {b"inproc"}
    finally:
        launcher.close()


def test_workers_of_a_virtual_environment_run_in_it(tmp_path):
    venv.create(tmp_path, system_site_packages=True)
    script = """
import os
from nbgpu._backends.local.launcher import Launcher
from tests.backends.local.puppet import ENTRY, Puppet
puppet = Puppet(Launcher(os.environ, entry=ENTRY))
print(puppet.ask("send(sys.prefix)"), puppet.ask("send(os.getpid())") == puppet.worker.pid)
"""
    command = [tmp_path / "Scripts" / "python.exe", "-c", script]
    output = subprocess.check_output(command, cwd=ROOT, text=True, timeout=PATIENCE)
    assert output.strip() == f"{tmp_path} True" and sys.prefix != str(tmp_path)
