"""The trial of CUDA IPC between two real processes, against a driver that keeps its "GPU memory" in files."""

import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="builds a library")

# FAULT names what goes wrong, and where: 1 is the notebook, and 2 the other process.
DRIVER = r"""
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#define SIZE (2 << 20)
typedef struct { char name[64]; } Handle;
static int has(const char *kind) {
    char name[40];
    sprintf(name, "%s%d", kind, getenv("CUDA_DEVICE_ORDER") ? 2 : 1);
    return !strcmp(getenv("FAULT"), name);
}
static char *mapped(const char *name, int flags) {
    int file = open(name, O_RDWR | O_CREAT, 0600);
    return ftruncate(file, SIZE) ? 0 : mmap(0, SIZE, PROT_READ | PROT_WRITE, flags, file, 0);
}
int cuIpcGetMemHandle(Handle *handle, char *at) { sprintf(handle->name, "%d", getpid()); return 0; }
int cuMemAlloc_v2(char **at, size_t size) {
    Handle own;
    cuIpcGetMemHandle(&own, 0);
    *at = mapped(own.name, MAP_SHARED);
    return has("full") ? 2 : 0;
}
int cuIpcOpenMemHandle_v2(char **at, Handle handle, int flags) {
    if (has("crash")) _exit(1);
    *at = has("zeros") ? calloc(SIZE, 1) : malloc(SIZE);
    if (!has("zeros")) memcpy(*at, mapped(handle.name, MAP_SHARED), SIZE);
    if (has("wipes")) memset(mapped(handle.name, MAP_SHARED), 0, SIZE);
    return has("refuses") ? 801 : 0;
}
int cuMemcpyHtoD_v2(char *to, char *from, size_t size) { memcpy(to, from, size); return 0; }
int cuMemcpyDtoH_v2(char *to, char *from, size_t size) { memcpy(to, from, size); return 0; }
int cuDevicePrimaryCtxGetState(int device, int *flags, int *active) { *active = !has("unused"); return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
#define NOTHING(name) int name() { return 0; }
NOTHING(cuInit) NOTHING(cuDevicePrimaryCtxRetain) NOTHING(cuCtxSetCurrent) NOTHING(cuCtxPushCurrent_v2)
NOTHING(cuCtxPopCurrent_v2) NOTHING(cuStreamSynchronize) NOTHING(cuCtxSynchronize) NOTHING(cuMemFree_v2)
NOTHING(cuIpcCloseMemHandle) NOTHING(cuDeviceGet) NOTHING(cuDeviceGetName) NOTHING(cuDeviceTotalMem_v2)
NOTHING(cuDeviceGetUuid_v2)
"""

ASK_TWICE = """
import os
from nbgpu._devices import Gpu, can_share, memory
gpu = Gpu(0, memory.uuid(0), "", 0, number=0)
first = can_share(gpu)
os.environ["FAULT"] = ""
print(first, can_share(gpu))
"""


@pytest.fixture(scope="module")
def driver_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(build, input=DRIVER.encode(), check=True)
    return folder


@pytest.fixture
def ask_twice(driver_folder, tmp_path, monkeypatch, pytestconfig):
    """Asks whether IPC may be used: with a fault, then without. Gives the answers and the warnings."""

    def ask(fault):
        monkeypatch.setenv("LD_LIBRARY_PATH", str(driver_folder))
        monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
        monkeypatch.setenv("FAULT", fault)
        monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
        command = [sys.executable, "-W", "always", "-c", ASK_TWICE]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        return done.stdout.strip(), done.stderr

    return ask


def test_a_route_that_works_is_taken_in_silence(ask_twice):
    assert ask_twice("") == ("True True", "")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("zeros2", "the notebook's data arrived changed"),
        ("zeros1", "the worker's data arrived changed"),
        ("wipes2", "sharing changed the notebook's own data"),
        ("wipes1", "sharing changed the worker's own data"),
        ("refuses1", "cuIpcOpenMemHandle_v2 gave error 801"),
        ("refuses2", "cuIpcOpenMemHandle_v2 gave error 801"),
        ("crash2", "the other process gave no answer"),
    ],
)
def test_a_fault_in_either_direction_closes_the_route_for_good_with_one_warning(ask_twice, fault, cause):
    answers, warned = ask_twice(fault)
    assert answers == "False False"
    assert warned.count(f"CUDA IPC does not work on GPU 0 ({cause})") == 1


@pytest.mark.parametrize("state", ["unused1", "full1", "full2"])
def test_a_gpu_that_is_unused_or_full_is_tried_later(ask_twice, state):
    assert ask_twice(state) == ("False True", "")
