"""The peak of a whole GPU's used memory. Another process samples it, so as not to slow the timed one."""

import contextlib
import select
import subprocess
import sys

_INTERVAL = 0.01  # seconds


@contextlib.contextmanager
def peak(uuid):
    """Gives a list that afterwards holds the peak in GiB, or nothing if NVML cannot tell."""
    found, command = [], [sys.executable, "-m", __name__, uuid]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as sampler:
        sampler.stdout.readline()
        try:
            yield found
        finally:
            answer, _ = sampler.communicate("stop\n")
    found += [int(count) / 2**30 for count in answer.split()]


def main():
    import pynvml

    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByUUID(sys.argv[1].encode())

    def used():
        return pynvml.nvmlDeviceGetMemoryInfo(handle).used

    most = used()
    print("ready", flush=True)
    while not select.select([sys.stdin], [], [], _INTERVAL)[0]:
        most = max(most, used())
    print(max(most, used()))


if __name__ == "__main__":
    main()
