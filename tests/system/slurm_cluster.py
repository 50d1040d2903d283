"""A private Slurm on the two test hosts. It reads and changes nothing of the machine's own."""

import os
import re
import secrets
import subprocess
import sys
from pathlib import Path

from tests.system.hosts import wait_until

CONFIG = """
ClusterName=pipeloom
SlurmctldHost=node0
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool.%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=node[0-1] CPUs=4 RealMemory=8000
PartitionName=all Nodes=ALL Default=YES
"""
# cred_expire is also how long a requeued job is held back.


class Slurm:
    def __init__(self, hosts, folder):
        self.login = hosts[0]
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.env = {**os.environ, "SLURM_CONF": str(folder / "slurm.conf"), "PATH": path}
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        socket = folder / "munge.socket"
        munge = self.login.start("munged", "--foreground", "--force", f"--socket={socket}", *files)
        munge.wait_until(socket.exists)
        self.daemons = [self.login.start("slurmctld", "-D", env=self.env)]
        self.daemons += [
            host.start("slurmd", "-D", "-N", host.name, env=self.env) for host in hosts
        ]
        wait_until(self._idle, self.logs, timeout=60)

    def _idle(self):
        command = self.login.wrap("sinfo", "--noheader", "--format=%D %T")
        return subprocess.run(command, env=self.env, capture_output=True).stdout == b"2 idle\n"

    def logs(self):
        return "\n".join(daemon.output[-2000:] for daemon in self.daemons)

    def call(self, *command, **options):
        return self.login.call(*command, env=self.env, **options)

    def submit(self, folder, *arguments):
        return BatchJob(self, folder, self.call("sbatch", "--parsable", *arguments, cwd=folder))


class BatchJob:
    def __init__(self, slurm, folder, number):
        self.slurm = slurm
        self.id = number.strip()
        self.log = folder / f"slurm-{self.id}.out"

    @property
    def output(self):
        return self.log.read_text() if self.log.exists() else ""

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", self.slurm.call("scontrol", "show", "job", self.id))[1]

    def _ended(self):
        return self.field("JobState") in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")

    def wait_until(self, condition):
        def reached():
            result = condition()
            assert result or not self._ended(), f"it ended early:\n{self.output}"
            return result

        return wait_until(reached, lambda: self.output + self.slurm.logs())

    def finish(self, state="COMPLETED"):
        wait_until(self._ended, lambda: self.output + self.slurm.logs())
        assert self.field("JobState") == state, self.output
        return self.output
