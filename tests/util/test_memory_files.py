import errno
import os
import sys

import pytest

from nbgpu._util.memory_files import memory_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs anonymous shared files")


def test_a_file_has_its_size_and_no_program_inherits_it():
    file = memory_file("nbgpu-test", 5)
    assert os.pread(file.number, 9, 0) == bytes(5)
    assert not os.get_inheritable(file.number)


def test_a_refusal_gives_the_systems_reason():
    with pytest.raises(OSError) as refusal:
        memory_file("x" * 300, 5)
    assert refusal.value.errno == errno.EINVAL
