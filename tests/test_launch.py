"""The recipes in launch/. test_clusters.py runs nodes.sh."""

import json

import pytest

from tests.support.running import output_of
from tests.support.servers import free_ports

# They do for two nodes on this machine what Slurm's would.
SCONTROL = "#!/bin/sh\necho 127.0.0.1\necho 127.0.0.1\n"
SRUN = '#!/bin/sh\nshift\nSLURM_NODEID=1 "$@" &\nSLURM_NODEID=0 "$@" && wait $!\n'


def assert_two_ranks_verified(printed):
    report = json.loads(printed)
    assert (report["verified"], [own["rank"] for own in report["ranks"]]) == (True, [0, 1])


@pytest.mark.slow
def test_accelerate(moe):
    port = f"PORT={free_ports(1)[0]}"
    assert_two_ranks_verified(output_of("env", port, "launch/accelerate.sh", 2, moe, "--tp=2", "--verify", "--json"))


@pytest.mark.slow
def test_slurm_with_stand_ins(moe, tmp_path):
    for name, script in (("scontrol", SCONTROL), ("srun", SRUN)):
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    job = f"PATH={tmp_path}:$PATH PORT={free_ports(1)[0]} SLURM_JOB_NODELIST=here SLURM_JOB_NUM_NODES=2"
    assert_two_ranks_verified(output_of("bash", "-c", f"{job} launch/slurm.sbatch {moe} --ep=2 --verify --json"))
