"""What holds for a worker on every platform."""

import os
import pickle
import sys
import threading

import psutil
import pytest

from tests.backends.local.puppet import Puppet
from tests.kernel import is_running, wait_until

SLEEPER = """
import subprocess
child = subprocess.Popen([sys.executable, "-c", "import time; print(flush=True); time.sleep(600)"], stdout=-1)
child.stdout.readline()
"""


def test_messages_sent_before_the_start_arrive_in_order(puppet):
    for number in range(2000):
        puppet.run("send(value)", number)
    assert [puppet.receive() for _ in range(2000)] == list(range(2000))
    assert puppet.ask("send(os.getpid())") == puppet.worker.pid


def test_large_buffers_arrive_whole_and_writable(puppet):
    data = os.urandom(1 << 20) * 40
    code = "import pickle; value[0][0] ^= 1; send([pickle.PickleBuffer(value[0]), value[1]])"
    buffer, plain = puppet.ask(code, [pickle.PickleBuffer(data), data])
    buffer[0] ^= 1
    assert buffer == data and plain == data


def test_sending_never_waits_for_a_worker_that_does_not_read(puppet):
    puppet.ask("send(1); import time; time.sleep(600)")
    for _ in range(50):
        puppet.run("", bytes(1 << 20))
    assert "killed" in puppet.end().cause
    puppet.run("")
    puppet.worker.interrupt()
    assert puppet.events == [("message", 1), ("exit",)]


def test_a_message_half_sent_does_not_hide_why_the_worker_ended(launcher):
    for _ in range(3):
        puppet = Puppet(launcher)
        puppet.run("os._exit(6)")
        puppet.run("", bytes(32 << 20))
        assert puppet.wait().cause == "exited with code 6"


def test_threads_of_a_worker_send_while_another_receives(puppet):
    puppet.run("""
import threading
threading.Thread(target=lambda: send(link.receive())).start()
for n in range(4):
    threading.Thread(target=lambda n=n: [send(bytes([n]) * 300_000) for _ in range(10)]).start()
threading.Event().wait()
""")
    assert sorted(puppet.receive() for _ in range(40)) == [bytes([n // 10]) * 300_000 for n in range(40)]
    assert puppet.ask("echo") == ("echo", None)


def test_output_has_its_ticket_and_its_place_among_messages(puppet):
    puppet.run("""
for index in range(200):
    link.shared_status.begin(7, index)
    print(index, end="")
    link.drain_output()
    os.write(2, b"!")
    send(index)
    link.shared_status.end()
os._exit(0)
""")
    puppet.wait()
    expected = [(("stdout", str(i), (7, i)), ("stderr", "!", (7, i)), ("message", i)) for i in range(200)]
    assert puppet.events == [event for events in expected for event in events] + [("exit",)]


def test_output_of_c_code_and_children_is_caught(puppet):
    puppet.ask("""
import ctypes, subprocess
ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).puts(b"from C")
link.drain_output()
subprocess.run([sys.executable, "-c", "print('from a child')"])
send(None)
""")
    assert puppet.printed().splitlines() == ["from C", "from a child"]


def test_a_flood_arrives_whole_before_the_exit(puppet):
    puppet.run("print('€' * 1_000_000, end='end'); os.write(1, b'\\xff'); os._exit(3)")
    exit = puppet.wait()
    assert puppet.printed() == "€" * 1_000_000 + "end\ufffd"
    assert exit.cause == "exited with code 3" and exit.output.endswith("€end\ufffd")


def test_a_thread_that_prints_for_ever_holds_up_no_message(puppet):
    puppet.run("import threading; threading.Thread(target=lambda: [print(1) for _ in iter(int, 1)]).start()")
    assert [puppet.ask("link.drain_output(); send(value)", n) for n in range(20)] == list(range(20))


def test_a_crash_leaves_its_messages_ticket_and_journal(puppet):
    puppet.run("""
import faulthandler
link.shared_status.record(b"old"); link.shared_status.clear()
link.shared_status.record(b"a"); link.shared_status.record(b""); link.shared_status.record(b"c")
link.shared_status.begin(3, 9)
send(bytes(1 << 20))
faulthandler._sigsegv() if sys.platform != "win32" else faulthandler._read_null()
""")
    puppet.run("never read")
    exit = puppet.wait()
    assert puppet.receive() == bytes(1 << 20)
    assert (exit.item_id, list(exit.journal)) == ((3, 9), [b"a", b"", b"c"])
    assert ("access violation" if sys.platform == "win32" else "SIGSEGV") in exit.cause
    assert "<string>" in exit.output


def test_the_ticket_shows_while_the_worker_runs(puppet):
    assert puppet.worker.item_id is None
    puppet.ask("link.shared_status.begin(0, 5); send(None)")
    assert puppet.worker.item_id == (0, 5)
    assert puppet.ask("link.shared_status.end(); send(link.shared_status.record(bytes(2 << 20)))") is False
    assert puppet.worker.item_id is None


def test_a_kill_in_the_middle_of_a_message_is_an_ordinary_exit(launcher):
    for _ in range(5):
        puppet = Puppet(launcher)
        puppet.ask("while True: send(bytes(4 << 20))")
        assert puppet.end().cause.startswith("was killed")


def test_interrupts_are_ignored_until_the_entry_wants_them(puppet):
    assert puppet.ask("send(signal.getsignal(signal.SIGINT) == signal.SIG_IGN)")
    puppet.ask(f"""
import time
signal.signal(signal.SIGINT, signal.default_int_handler)
{SLEEPER}
try:
    send("sleeping")
    while True:  # A signal that comes just before a sleep does not end it.
        time.sleep(0.05)
except KeyboardInterrupt:
    send(child.wait())
""")
    puppet.worker.interrupt()
    assert puppet.receive() != 0


def test_a_worker_takes_its_children_and_its_folder_along(puppet):
    pid, folder = puppet.ask(f"""{SLEEPER}
folder = os.path.join(link.folder, str(os.getpid()))
os.mkdir(folder)
send((child.pid, folder))
""")
    child = psutil.Process(pid)
    puppet.run("os._exit(0)")
    puppet.wait()
    assert not os.path.exists(folder)
    wait_until(lambda: not is_running(child))


def test_each_worker_has_its_own_variables_and_no_input(launcher):
    puppets = [Puppet(launcher, CUDA_VISIBLE_DEVICES=mask) for mask in ("GPU-1", "", "2")]
    code = "send((os.environ['CUDA_VISIBLE_DEVICES'], sys.stdin.read()))"
    assert [puppet.ask(code) for puppet in puppets] == [("GPU-1", ""), ("", ""), ("2", "")]
    for puppet in puppets:
        puppet.end()


def test_a_kill_right_after_the_start_ends_the_worker(launcher):
    assert all("killed" in Puppet(launcher).end().cause for _ in range(5))
    assert launcher.alive


def test_a_listener_that_raises_stops_its_worker(puppet):
    puppet.on_message = lambda message: 1 / 0
    puppet.run("send(1)")
    assert "ZeroDivisionError" in puppet.wait().cause


def test_an_entry_that_raises_shows_its_traceback(puppet):
    puppet.run("raise LookupError('no luck')")
    exit = puppet.wait()
    assert exit.cause == "exited with code 1" and "LookupError: no luck" in exit.output


def test_a_missing_entry_is_named(new_launcher):
    exit = Puppet(new_launcher(entry="no_such_module:main")).wait()
    assert exit.cause == "could not start: ModuleNotFoundError: No module named 'no_such_module'"


def test_a_broken_interpreter_gives_its_output(new_launcher, tmp_path):
    assert "encodings" in Puppet(new_launcher(PYTHONHOME=str(tmp_path))).wait().output


def test_a_launcher_outlives_the_thread_that_made_it(new_launcher):
    made = []

    def make():
        made.append(new_launcher())
        made.append(Puppet(made[0]))
        made[1].ask("send(1)")

    thread = threading.Thread(target=make)
    thread.start()
    thread.join()
    launcher, first = made
    assert Puppet(launcher).ask("send(2)") == 2 and first.ask("send(3)") == 3


def test_closing_ends_all_and_later_starts_fail(new_launcher):
    launcher = new_launcher()
    puppet = Puppet(launcher)
    folder = puppet.ask("send(link.folder)")
    process = psutil.Process(puppet.worker.pid)
    launcher.close()
    assert not launcher.alive and not is_running(process) and not os.path.exists(folder)
    assert puppet.wait().cause == "was stopped"
    assert "closed" in Puppet(launcher).wait().cause


@pytest.mark.parametrize("name", ["random", "json", "socket"])
def test_a_file_beside_the_notebook_hides_no_standard_module(new_launcher, tmp_path, monkeypatch, name):
    (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong one')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert Puppet(new_launcher()).ask(f"import {name}; send(1)") == 1
