import getpass
import os
import platform

import pytest

from nbgpu._check.redaction import redact


@pytest.fixture(autouse=True)
def someone(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "node7.lab.example")
    monkeypatch.setattr(os, "environ", {"HOME": "/home/Ada L", "USERPROFILE": "/home/Ada L"})
    os.environ |= {"WANDB_API_KEY": "opensesame", "DB_PWD": "letmein", "TOKENIZERS_PARALLELISM": "false"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("key opensesame refused", "key <secret> refused"),
        ("Bearer made0up" + "x" * 24, "Bearer <secret>"),
        ("Bearer hf_" + "x" * 34, "Bearer <secret>"),
        ("proxy http://me:pw@proxy:80/x failed", "proxy <url> failed"),
        ('File "/home/Ada L/work/train.py", line 3', 'File "<folder>/train.py", line 3'),
        ("no /scratch/project/libcuda.so.1", "no <folder>/libcuda.so.1"),
        ("letmein in /mnt/c/Users/A B/our project/x.py", "<secret> in <folder>/x.py"),
        ("/a/x.py needs /b/y.py, and/or more", "<folder>/x.py needs <folder>/y.py, and/or more"),
        (r"in C:\Users\someone\x.dll", "in <folder>/x.dll"),
        ("ada on node7.lab.example; node7:12 [0] NCCL WARN", "<user> on <host>; <host>:12 [0] NCCL WARN"),
        ("pytest-of-ada has no adapter", "pytest-of-<user> has no adapter"),
        ("GPU-a1000000-0000-0000-0000-000000000000,GPU-a2", "GPU-<id>,GPU-<id>"),
        ("MIG-GPU-a1000000-0000-0000-0000-000000000000/1/0", "MIG-<id>"),
        ("a1000000-0000-0000-0000-000000000000", "<id>"),
        ("to [10.0.3.4]:29500 or fe80::1ff:fe23:4567", "to [<address>]:29500 or <address>"),
    ],
)
def test_what_may_identify_the_user_is_replaced(text, expected):
    assert redact(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "CUDA error in cuIpcOpenMemHandle_v2: CUDA-capable device(s) is/are busy or unavailable",
        "/dev/shm is full at 12:30:45, in c10d::TCPStore::check; expandable_segments:false",
        "libcudnn 9.1.0.70: undefined symbol: _ZN3c104cuda20CUDACachingAllocator9allocatorE",
        "GPU-direct needs NCCL 2.27.3; cudaErrorLaunchOutOfResources, CUBLAS_STATUS_NOT_INITIALIZED",
    ],
)
def test_what_explains_a_fault_stays(text):
    assert redact(text) == text
