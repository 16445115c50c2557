"""A real Slurm on the test hosts: its controller on the first, and a node on each."""

import subprocess
import time
from contextlib import contextmanager

import pytest

from tests.support.making import ROOT
from tests.support.ranks import LIMIT_SECONDS
from tests.support.running import ENVIRONMENT

UNPACKED = ROOT / ".venv/slurm/usr"
_CONFIG = """
ClusterName=tests
SlurmctldHost=host0
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
SelectType=select/cons_tres
MailProg=/bin/true
PluginDir={plugins}
StateSaveLocation={disk}/state
SlurmdSpoolDir={disk}/spool
SlurmctldPidFile={disk}/slurmctld.pid
SlurmdPidFile={disk}/slurmd.pid
SlurmctldLogFile=/dev/null
SlurmdLogFile=/dev/null
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
GresTypes=gpu
NodeName=host[0-{last}] CPUs=2 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, hosts):
        self._hosts, self._daemons = hosts, []
        (plugins,) = UNPACKED.glob("lib/*/slurm-wlm")
        folder = hosts.shared
        (folder / "slurm.conf").write_text(_CONFIG.format(plugins=plugins, disk=hosts.disk, last=hosts.count - 1))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # version 2 would ask systemd
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")  # these play the GPUs
        self._variables = ENVIRONMENT | {
            "PATH": f"{UNPACKED}/bin:{ENVIRONMENT['PATH']}",
            "LD_LIBRARY_PATH": f"{plugins}:{plugins.parent}",
            "SLURM_CONF": str(folder / "slurm.conf"),
        }

    def start(self, host, daemon, *arguments):
        command = [UNPACKED / "sbin" / daemon, "-D", *arguments]
        with (self._hosts.disk_of(host) / f"{daemon}.out").open("w") as log:
            self._daemons.append(self._hosts.popen(host, command, self._variables, stdout=log, stderr=log))

    def run(self, *command):
        """Return the output of one of Slurm's commands. It runs on the first host, in the root of the clone."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = self._hosts.popen(0, command, self._variables, cwd=ROOT, **pipes)
        return process.communicate(timeout=LIMIT_SECONDS)[0].strip()

    def submit(self, *arguments):
        """Wait for a batch job. Return its last state, and what it wrote to each stream."""
        output, errors = self._hosts.shared / "output", self._hosts.shared / "errors"
        job = self.run("sbatch", "--parsable", f"--output={output}", f"--error={errors}", *arguments)
        assert job.isdigit(), job
        query = ("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")
        state = self.wait_for(query, "COMPLETED", "FAILED")  # sbatch --wait looks only every 32 s
        return state, output.read_text(), errors.read_text()

    def wait_for(self, command, *outputs):
        deadline = time.monotonic() + LIMIT_SECONDS
        while (output := self.run(*command)) not in outputs:
            assert time.monotonic() < deadline, f"{output}\n{self._logs()}"
            assert all(daemon.poll() is None for daemon in self._daemons), self._logs()
            time.sleep(0.5)
        return output

    def _logs(self):
        folders = map(self._hosts.disk_of, range(self._hosts.count))
        return "\n".join(path.read_text() for folder in folders for path in folder.glob("*.out"))


@contextmanager
def slurm_on(hosts):
    """Yields it once all nodes are idle. Each has two GPUs, as far as Slurm knows."""
    if not UNPACKED.exists():
        pytest.skip("needs Slurm; launch/slurm.sh unpacks it")
    slurm = Slurm(hosts)
    slurm.start(0, "slurmctld")
    for host in range(hosts.count):
        slurm.start(host, "slurmd", "-d", UNPACKED / "sbin/slurmstepd")
    slurm.wait_for(("sinfo", "--noheader", "--format=%D %T"), f"{hosts.count} idle")
    try:
        yield slurm
    finally:
        slurm.run("scancel", "--full", "--signal=KILL", "--partition=all")  # a job outlives its daemons
