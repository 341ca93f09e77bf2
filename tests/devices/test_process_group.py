import sys
from types import SimpleNamespace

import pytest

import nbgpu
from nbgpu._devices.process_group import keep_rendezvous_local


def test_a_rendezvous_that_cannot_be_kept_local_is_refused_unless_torch_has_none(monkeypatch):
    def torch(is_available):
        return SimpleNamespace(distributed=SimpleNamespace(is_available=lambda: is_available))

    monkeypatch.delitem(sys.modules, "torch.distributed.rendezvous", raising=False)
    keep_rendezvous_local(torch(False))
    with pytest.raises(nbgpu.Error, match="torch.distributed.rendezvous"):
        keep_rendezvous_local(torch(True))
