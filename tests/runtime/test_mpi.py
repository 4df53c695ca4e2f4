"""Real MPI, with all ranks on this computer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kits.runtime_kit import ROOT

pytest.importorskip("mpi4py")

# Open MPI's guards would refuse more ranks than cores, and a container's root user.
OPEN_MPI = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


def on_ranks(count, *arguments):
    """Under mpi4py's runner, an exception on one rank ends them all."""
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    if not mpiexec:
        pytest.skip("needs mpiexec, which the wheel mpich brings")
    command = [mpiexec, "-n", str(count), sys.executable, "-m", "mpi4py", *arguments]
    environment = os.environ | OPEN_MPI | {"FUSEC_JIT": "", "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("count", [1, 4])
def test_ranks_work_together(device, count):
    assert f"{count} ranks passed" in on_ranks(count, "-m", "tests.kits.mpi_cases", device.name)


def test_the_example(device):
    printed = on_ranks(2, "examples/distributed_network.py", "--extent", "4", "--device", device.name)
    assert "2 slices on 2 ranks" in printed and "the result is right" in printed
