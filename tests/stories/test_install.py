"""Installed outside the checkout, nbgpu runs the main job."""

import os
import subprocess
import sys

import pytest

from tests.kernel import ROOT

JOB = """
import torch
X = torch.DoubleTensor([[1, 3, 2, 3], [2, 3, 5, 6], [1, 2, 3, 4]])
get_ipython().run_line_magic("load_ext", "nbgpu")
import nbgpu
r = get_ipython().run_cell_magic("gpu_map", "j in range(4) -q", "X.to(nbgpu.device()) ** j, nbgpu.__file__")
print([int(power.sum()) for power, _ in r], *{nbgpu.__file__, *(file for _, file in r)})
"""


def pip(*arguments):
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), *options], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_main_job_from(way, tmp_path):
    if way == "wheel":
        pip("wheel", ROOT, "--wheel-dir", tmp_path)
        source = next(tmp_path.glob("nbgpu-*.whl"))
    elif (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    target = tmp_path / "site-packages"
    pip("install", source, "--target", target)
    env = {**os.environ, "PYTHONPATH": str(target), "IPYTHONDIR": str(tmp_path)}
    command = [sys.executable, "-m", "IPython", "--no-banner", "-c", JOB]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=True)
    assert done.stdout.endswith(f"[12, 35, 127, 539] {target / 'nbgpu' / '__init__.py'}\n")
    assert (target / "nbgpu" / "py.typed").exists()
