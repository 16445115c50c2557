"""launch/slurm.sbatch, under a real Slurm on two hosts."""

import json

from tests.support.clusters import several_hosts
from tests.support.slurm import slurm_on


def test_the_recipe_runs_a_rank_for_each_gpu_and_fails_if_they_do(moe):
    with several_hosts(2, debian=True) as hosts, slurm_on(hosts) as slurm:
        options = ["--tp=2", "--ep=4", "--device=cpu", "--verify", "--json"]
        state, output, errors = slurm.submit("--nodes=2", "--gpus-per-node=2", "launch/slurm.sbatch", moe, *options)
        assert state == "COMPLETED", errors
        report = json.loads(output)
        assert (report["verified"], [own["rank"] for own in report["ranks"]]) == (True, [0, 1, 2, 3])

        absent = hosts.shared / "no such folder"
        state, _, errors = slurm.submit("--nodes=2", "--gpus-per-node=1", "launch/slurm.sbatch", absent, "--ep=2")
        assert state == "FAILED"
        assert f"{absent} does not exist" in " ".join(errors.split())
