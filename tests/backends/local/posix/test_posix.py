"""The template, descriptors, and machines that are short of something."""

import contextlib
import errno
import gc
import os
import stat
import sys
import tempfile

import psutil
import pytest

from nbgpu._util.process import Descriptor
from tests.backends.local.puppet import MODULE, Puppet
from tests.kernel import is_running, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

WAS_FORKED = f"send(sys.modules['{MODULE}'].IMPORTED_BY != os.getpid())"


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module that workers can import, and returns its name."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(source):
        (tmp_path / "preloaded.py").write_text(source)
        return "preloaded"

    return write


@contextlib.contextmanager
def descriptor_limit(limit):
    import resource

    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_forks_have_their_own_random_numbers_and_numbers_of_threads(new_launcher):
    launcher = new_launcher(MODULE, "numpy.random", "torch", OMP_NUM_THREADS="2", MKL_NUM_THREADS="2")
    puppets = [Puppet(launcher, OMP_NUM_THREADS="2") for _ in range(2)]
    assert [puppet.ask(WAS_FORKED) for puppet in puppets] == [True, True]
    code = "import random, numpy, torch; send([random.random(), numpy.random.rand(), torch.rand(1).item()])"
    assert len({number for puppet in puppets for number in puppet.ask(code)}) == 6
    code = """
from threadpoolctl import threadpool_info
send({torch.get_num_threads(), *(library["num_threads"] for library in threadpool_info())})
"""
    assert [puppet.ask(code) for puppet in puppets] == [{2}, {2}]
    other = Puppet(launcher, OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    follow = "import nbgpu._libraries.torch, nbgpu._worker.threads as threads; threads.follow_variables()"
    assert other.ask(WAS_FORKED) and other.ask(f"import torch; {follow}{code}") == {1}


def test_a_variable_that_a_fork_cannot_heed_gets_a_new_interpreter(new_launcher):
    launcher = new_launcher(MODULE, PYTHONHASHSEED="1")
    assert Puppet(launcher, PYTHONHASHSEED="1", CUDA_VISIBLE_DEVICES="3", COLOUR="red").ask(WAS_FORKED)
    assert Puppet(launcher, PYTHONHASHSEED="0").ask("send(sys.flags.hash_randomization)") == 0


def test_a_template_with_a_thread_is_not_forked(new_launcher, module):
    name = module("import threading; threading.Thread(target=threading.Event().wait).start()")
    assert not Puppet(new_launcher(MODULE, name)).ask(WAS_FORKED)


def test_a_crash_while_preloading_gives_its_output(new_launcher, module):
    launcher = new_launcher(module("import os; print('bad build'); os._exit(4)"))
    exit = Puppet(launcher).wait()
    assert (exit.cause, exit.output) == ("was lost: its launcher exited with code 4", "bad build\n")
    assert not launcher.alive


def test_a_stuck_import_holds_up_neither_kill_nor_close(new_launcher, module, tmp_path):
    note = tmp_path / "pid"
    launcher = new_launcher(module(f"import os; os.symlink(str(os.getpid()), '{note}'); sum(iter(int, 1))"))
    first, second = Puppet(launcher), Puppet(launcher)
    wait_until(note.is_symlink)
    template = psutil.Process(int(os.readlink(note)))
    assert first.end().cause == "was killed while it started"
    launcher.close()
    assert second.wait().cause == "was stopped" and not is_running(template)


def test_macos_spawns_and_makes_no_linux_call(new_launcher, module, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import ctypes, os, psutil, socket, sys, sysconfig\n"
        "sysconfig.get_config_vars()\n"
        "sys.platform = 'freebsd'\n"  # "darwin" would need macOS's C library
        "del socket.MSG_CMSG_CLOEXEC\n"
    )
    monkeypatch.setattr("nbgpu._util.memory_files._libc", None)
    monkeypatch.setattr("nbgpu._backends.local.channel._DONT_WAIT", 0)
    puppet = Puppet(new_launcher(MODULE, PYTHONPATH=str(tmp_path)))
    assert not puppet.ask(WAS_FORKED)
    puppet.run("link.shared_status.begin(1, 2); print(sys.platform); os._exit(5)")
    exit = puppet.wait()
    assert (exit.cause, exit.item_id, exit.output) == ("exited with code 5", (1, 2), "freebsd\n")


def test_descriptors_travel_both_ways(puppet):
    with tempfile.TemporaryFile() as file:
        descriptors = [Descriptor(os.dup(file.fileno())) for _ in range(300)]
        back = puppet.ask("[os.write(d.number, b'x') for d in value]; send(value[:2] * 2)", descriptors)
    assert os.pread(back[1].number, 999, 0) == b"x" * 300
    assert back[0] is back[2] and back[0].number not in {d.number for d in descriptors}


def test_signals_never_tear_a_message(puppet):
    puppet.run("""
armed = False
def stop(*_):
    global armed
    if armed:
        armed = False
        raise KeyboardInterrupt
signal.signal(signal.SIGALRM, stop)
signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
stops = 0
while stops < 50:
    try:
        armed = True
        send(bytes(1 << 20))
        armed = False
    except KeyboardInterrupt:
        stops += 1
send("done")
""")
    while (message := puppet.receive()) != "done":
        assert message == bytes(1 << 20)


def test_a_daemon_lives_as_long_as_its_own_worker(launcher, puppet):
    code = "import subprocess; send(int(subprocess.getoutput('setsid sleep 600 >/dev/null 2>&1 & echo $!')))"
    daemon = psutil.Process(puppet.ask(code))
    other = Puppet(launcher)
    other.ask("send(1)")
    other.end()
    assert is_running(daemon)
    puppet.end()
    assert not is_running(daemon)


def test_workers_leave_no_descriptor_behind(launcher):
    def cycle():
        puppet = Puppet(launcher)
        template = psutil.Process(puppet.ask("send(os.getppid())"))
        puppet.end()
        return template

    template = cycle()
    gc.collect()
    before = psutil.Process().num_fds(), template.num_fds()
    for _ in range(5):
        cycle()
    wait_until(lambda: psutil.Process().num_fds() <= before[0] and template.num_fds() <= before[1])


def test_idle_processes_never_wake(puppet):
    puppet.ask("from nbgpu._worker.kernel import start_kernel; start_kernel(link.folder); send(1)")
    worker = psutil.Process(puppet.worker.pid)
    family = [worker, worker.parent(), worker.parent().parent()]
    readings = []

    def unchanged_for_long():
        readings.append([psutil.Process(t.id).num_ctx_switches() for p in family for t in p.threads()])
        return readings[-120:] == readings[-1:] * 120

    wait_until(unchanged_for_long)


def test_too_few_descriptors_fail_the_extra_workers_only(new_launcher):
    gc.collect()
    with descriptor_limit(psutil.Process().num_fds() + 200):
        launcher = new_launcher(MODULE)
        puppets = [Puppet(launcher) for _ in range(60)]
    started = [puppet for puppet in puppets if hasattr(puppet.worker, "_sender")]
    assert len(started) >= 16 and all(puppet.ask("send(1)") for puppet in started)
    assert "raise `ulimit -n`" in puppets[-1].wait().cause


def test_a_worker_without_room_for_descriptors_says_so(puppet):
    puppet.ask("import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)); send(1)")
    puppet.run("", [Descriptor(os.open(os.devnull, os.O_RDONLY)) for _ in range(100)])
    assert "raise `ulimit -n`" in puppet.wait().cause


def test_only_the_user_can_reach_a_kernel_even_with_a_long_tmpdir(new_launcher, tmp_path, monkeypatch):
    long = tmp_path / ("x" * 200)
    long.mkdir()
    monkeypatch.setenv("TMPDIR", str(long))
    puppet = Puppet(new_launcher())
    code = "from nbgpu._worker.kernel import start_kernel; start_kernel(link.folder); send(link.folder)"
    folder = puppet.ask(code)
    worker = psutil.Process(puppet.worker.pid)
    sockets = getattr(worker, "net_connections", None) or worker.connections
    addresses = [connection.laddr for connection in sockets("all") if connection.laddr]
    assert addresses and all(str(address).startswith(folder + "/") for address in addresses)
    assert stat.S_IMODE(os.stat(folder).st_mode) == 0o700


@pytest.mark.parametrize("all_full", [False, True])
def test_a_full_temp_folder_is_passed_over_or_named(new_launcher, monkeypatch, all_full):
    make_file = tempfile.TemporaryFile

    with tempfile.TemporaryDirectory() as full:

        def probe(dir):
            if all_full or dir.startswith(full):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return make_file(dir=dir)

        monkeypatch.setenv("TMPDIR", full)
        monkeypatch.setattr(tempfile, "TemporaryFile", probe)
        puppet = Puppet(new_launcher())
        if all_full:
            assert "No space left on device" in puppet.wait().cause and "set TMPDIR" in puppet.exit.cause
        else:
            assert puppet.ask("send(os.path.isdir(link.folder))")
        assert not os.listdir(full)
