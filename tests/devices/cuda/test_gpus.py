import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest

from nbgpu._devices.cuda import driver as cuda_driver
from nbgpu._devices.cuda import inventory as gpus
from nbgpu._devices.cuda import through_torch
from nbgpu._devices.cuda.inventory import Gpu, Usage, holders, pinning, usage, visible_gpus
from nbgpu._util import errors
from tests import fake_nvml
from tests.fake_nvml import GIB, gpu_uuid, mig_uuid


@pytest.fixture
def cards(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    return fake_nvml.install(patch=monkeypatch.setattr)


def seen():
    return [(gpu.index, gpu.uuid) for gpu in visible_gpus()]


def numbered(*cards):
    return list(enumerate(map(gpu_uuid, cards)))


def driver_lists(monkeypatch, function, *cards):
    devices = [cuda_driver.Device(gpu_uuid(card), "Fake GPU", 16 * GIB) for card in cards]
    monkeypatch.setattr(cuda_driver, function, lambda: devices)


def run_python(code, **variables):
    done = subprocess.run(
        [sys.executable, "-c", code], env={**os.environ, **variables}, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout)


def test_without_a_mask_every_gpu_is_visible(cards):
    assert visible_gpus() == [Gpu(index, gpu_uuid(index), "Fake GPU", 16 * GIB) for index in range(4)]


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ("2,0", [2, 0]),
        (" 2, 0,", [2, 0]),
        ("1st,2nd", [1, 2]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("0,2,-1,1", [0, 2]),
        ("3,4,0", [3]),
        ("0,,1", [0]),
        ("1,0,1", []),
        (f"{gpu_uuid(3)},{gpu_uuid(1)}", [3, 1]),
        ("GPU-a2,GPU-a0", [2, 0]),
        ("GPU-a2,GPU-a,GPU-a0", [2]),
        ("GPU-a2,GPU-ff,GPU-a0", [2]),
        (f"GPU-a2,{gpu_uuid(2)}", []),
        ("GPU-a2,0", [2]),
        (mig_uuid(0, 0), []),
    ],
)
def test_the_mask_follows_the_rules_of_cuda(cards, monkeypatch, mask, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert seen() == numbered(*expected)


@pytest.mark.parametrize("mask", [mig_uuid(1, 1), "MIG-b11", f"MIG-{gpu_uuid(1)}/2/0"])
def test_a_mig_id_gives_that_instance(monkeypatch, mask):
    fake_nvml.install(mig={1: 2}, patch=monkeypatch.setattr)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert visible_gpus() == [Gpu(0, mig_uuid(1, 1), "Fake GPU MIG 1g.4gb", 4 * GIB)]


def test_bytes_from_an_old_pynvml_become_text(cards):
    for card in cards:
        card.uuid, card.name = card.uuid.encode(), card.name.encode()
    assert visible_gpus()[1] == Gpu(1, gpu_uuid(1), "Fake GPU", 16 * GIB)


def test_the_driver_orders_unlike_gpus_unless_pci_order_is_asked_for(cards, monkeypatch):
    driver_lists(monkeypatch, "devices_of_a_new_process", 2, 0, 1, 3)
    assert seen() == numbered(0, 1, 2, 3)
    cards[2].name = "Faster GPU"
    assert seen() == numbered(2, 0, 1, 3)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert seen() == numbered(0, 1, 2, 3)


def masks():
    return [pinning([gpu]) for gpu in visible_gpus()]


def by_number(*numbers):
    return [{"CUDA_VISIBLE_DEVICES": str(number), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"} for number in numbers]


def test_a_worker_gets_its_cards_number_in_pci_order_whatever_the_notebooks_order(cards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    assert masks() == by_number(3, 1)
    assert pinning(visible_gpus())["CUDA_VISIBLE_DEVICES"] == "3,1"
    cards[2].name = "Faster GPU"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    driver_lists(monkeypatch, "devices_of_a_new_process", 2, 0)
    assert masks() == by_number(2, 0)


def test_a_worker_gets_a_uuid_where_the_user_gave_one_and_under_mig(cards, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a2")
    assert masks() == [{"CUDA_VISIBLE_DEVICES": gpu_uuid(2)}]
    fake_nvml.install(mig={1: 2}, patch=monkeypatch.setattr)
    assert masks() == [{"CUDA_VISIBLE_DEVICES": gpu_uuid(2)}]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mig_uuid(1, 0))
    assert masks() == [{"CUDA_VISIBLE_DEVICES": mig_uuid(1, 0)}]


def test_a_jetsons_uuid_gets_the_prefix_that_cuda_needs(cards, monkeypatch):
    for card in cards:
        card.uuid = card.uuid.removeprefix("GPU-")
    assert masks() == by_number(0, 1, 2, 3)
    assert usage(visible_gpus()[1], None).total == 16 * GIB
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpu_uuid(1))
    assert masks() == [{"CUDA_VISIBLE_DEVICES": gpu_uuid(1)}]


def test_a_driver_that_does_not_answer_is_reported(cards, monkeypatch):
    cards[2].name = "Faster GPU"
    monkeypatch.setattr(cuda_driver, "library", object)
    monkeypatch.setattr(cuda_driver, "devices_in_use", lambda: None)
    monkeypatch.setattr(cuda_driver, "devices_of_a_new_process", lambda: None)
    with pytest.warns(errors.Warning, match="did not list its GPUs"):
        assert seen() == numbered(0, 1, 2, 3)


def test_without_a_driver_there_is_no_gpu_and_no_process_starts(cards, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", fake_nvml.refuse)
    monkeypatch.delattr(subprocess, "run")
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    assert visible_gpus() == []


@pytest.mark.parametrize(
    ("variables", "entries"),
    [
        ({}, ["0", "1"]),
        ({"CUDA_VISIBLE_DEVICES": "3, 1"}, ["3", "1"]),
        ({"CUDA_VISIBLE_DEVICES": "3,1", "HIP_VISIBLE_DEVICES": "2,0"}, ["2", "0"]),
    ],
)
def test_with_rocm_torch_lists_the_gpus_and_both_masks_pin_them(cards, monkeypatch, variables, entries):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(pynvml, "nvmlInit", fake_nvml.refuse)
    monkeypatch.setattr(through_torch, "is_rocm", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    card = SimpleNamespace(name="Radeon", total_memory=GIB)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert visible_gpus() == [Gpu(index, entry, "Radeon", GIB) for index, entry in enumerate(entries)]
    assert masks() == [{"CUDA_VISIBLE_DEVICES": entry, "HIP_VISIBLE_DEVICES": entry} for entry in entries]
    assert pinning([])["HIP_VISIBLE_DEVICES"] == "-1"


@pytest.mark.parametrize(
    ("mask", "expected"), [("1", {1: 1}), ("1,0", {0: 0, 1: 1}), ("3,1", {1: 1, 2: 3}), ("", {})]
)
def test_a_late_change_of_the_mask_keeps_the_notebooks_numbers(cards, monkeypatch, mask, expected):
    driver_lists(monkeypatch, "devices_in_use", 0, 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert seen() == numbered(0, 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    with pytest.warns(errors.Warning, match="changed after"):
        assert seen() == [(index, gpu_uuid(card)) for index, card in expected.items()]


FAKE_DRIVER = """
#include <string.h>
static int ready;
int cuInit(unsigned flags) { ready = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return ready ? 0 : 3; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, device ? "B MIG 1g" : "A"); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (size_t)8 << 30; return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, 0, 16); uuid[15] = device; return 0; }
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="builds a Linux library")
def test_where_nvml_fails_another_process_asks_the_driver(tmp_path):
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=FAKE_DRIVER.encode(), check=True)
    code = """
import dataclasses, json, sys, pynvml
from nbgpu._devices.cuda import driver as cuda_driver
from nbgpu._devices.cuda import inventory as gpus
def fail(): raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
pynvml.nvmlInit = fail
found = list(map(dataclasses.astuple, gpus.visible_gpus()))
print(json.dumps([found, cuda_driver.devices_in_use(), "torch" in sys.modules]))
"""
    found, initialised, imported_torch = run_python(code, LD_LIBRARY_PATH=str(tmp_path))
    assert found == [
        [0, "GPU-00000000-0000-0000-0000-000000000000", "A", 8 * GIB, None],
        [1, "MIG-00000000-0000-0000-0000-000000000001", "B MIG 1g", 8 * GIB, None],
    ]
    assert (initialised, imported_torch) == (None, False)


@pytest.mark.parametrize(("on_host", "unlisted"), [(True, 0), (False, 5 * GIB)])
def test_usage_is_the_process_share_where_nvml_can_tell(cards, monkeypatch, on_host, unlisted):
    monkeypatch.setattr(gpus, "_in_host_namespace", lambda: on_host)
    cards[1].processes, cards[1].load = {10: 2 * GIB, 11: 3 * GIB, 12: None}, 40
    gpu = visible_gpus()[1]
    assert usage(gpu, 10) == Usage(2 * GIB, 11 * GIB, 16 * GIB, 0.4)
    assert usage(gpu, 12).memory == 5 * GIB
    assert usage(gpu, 99).memory == unlisted


def test_what_nvml_refuses_is_unknown(cards, monkeypatch):
    gpu = visible_gpus()[0]
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", fake_nvml.refuse)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", fake_nvml.refuse)
    assert usage(gpu, 10) == Usage(0, 16 * GIB, 16 * GIB, None)
    assert holders(gpu, {}) == "GPU 0 (Fake GPU) has 16.0 GiB free of 16.0 GiB."
    monkeypatch.setattr(pynvml, "nvmlInit", fake_nvml.refuse)
    assert usage(gpu, 10) == Usage(None, None, None, None)
    assert "cannot tell" in holders(gpu, {})


def test_holders_are_named_largest_first(cards):
    cards[0].processes = {10: GIB // 2, 11: 9 * GIB, 2**22 + 1: 6 * GIB}
    assert holders(visible_gpus()[0], {10: "this notebook", 11: "worker 1"}).splitlines() == [
        "GPU 0 (Fake GPU) has 512 MiB free of 16.0 GiB.",
        "  worker 1: 9.0 GiB",
        "  another program (process 4194305): 6.0 GiB",
        "  this notebook: 512 MiB",
    ]


def test_in_a_container_no_process_is_blamed_on_a_guess(cards, monkeypatch):
    monkeypatch.setattr(gpus, "_in_host_namespace", lambda: False)
    cards[0].processes = {500: 9 * GIB}
    text = holders(visible_gpus()[0], {10: "worker 0"})
    assert "  process 500: 9.0 GiB" in text
    assert "outside this container" in text


@pytest.mark.gpu
def test_nvml_the_driver_and_torch_agree_on_real_gpus():
    code = """
import json, os, warnings
from nbgpu._devices.cuda import driver as cuda_driver
from nbgpu._devices.cuda import inventory as gpus
warnings.simplefilter("error", gpus.errors.Warning)
before = gpus.visible_gpus()
assert cuda_driver.devices_in_use() is None
probed = cuda_driver.devices_of_a_new_process()
import torch
held = torch.ones(2**28, dtype=torch.uint8, device="cuda")
assert cuda_driver.devices_in_use() == probed and gpus.visible_gpus() == before
assert gpus.usage(before[0], os.getpid()).memory >= held.numel()
assert "free of" in gpus.holders(before[0], {os.getpid(): "this notebook"})
print(json.dumps([[gpu.uuid for gpu in before], [gpu.uuid for gpu in probed], torch.cuda.device_count()]))
"""
    from_nvml, from_driver, count = run_python(code)
    assert from_nvml == from_driver
    assert len(from_nvml) == count
