import os
import sys

import pytest

from nbgpu._backends.local.launcher import Launcher
from tests.backends.local.puppet import ENTRY, MODULE, Puppet

WAYS = {"spawned": ()} | ({"forked": (MODULE,)} if sys.platform == "linux" else {})


@pytest.fixture(scope="module", params=WAYS)
def launcher(request):
    launcher = Launcher(os.environ, entry=ENTRY, preload=WAYS[request.param])
    yield launcher
    launcher.close()


@pytest.fixture
def puppet(launcher):
    puppet = Puppet(launcher)
    yield puppet
    puppet.end()


@pytest.fixture
def new_launcher():
    launchers = []

    def make(*preload, entry=ENTRY, **env):
        launchers.append(Launcher({**os.environ, **env}, entry=entry, preload=preload))
        return launchers[-1]

    yield make
    for launcher in launchers:
        launcher.close()
