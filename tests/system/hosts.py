"""Two hosts on one machine: network namespaces with their own names, joined by one veth pair.

They have no route to anywhere else. They share the file system, as a cluster's nodes do.
"""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
TRAIN = [sys.executable, ROOT / "train.py"]
_ENTER = 'mount --bind "$1" /etc/hosts && hostname "$2" && shift 2 && exec "$@"'


def call(*command, **options):
    """Run a command that must succeed, and return what it printed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done.stdout


def read_metrics(run_dir):
    path = Path(run_dir, "metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def wait_until(condition, explain, timeout=180):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s in vain:\n{explain()}"
        time.sleep(0.1)
    return result


class Job:
    def __init__(self, command, log, **options):
        self.log = log
        with log.open("w") as stream:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **options,
            )

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait_until(self, condition):
        def reached():
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, f"it ended early:\n{self.output}"
            return result

        return wait_until(reached, lambda: self.output)

    def finish(self, status=0, timeout=180):
        """Wait for the end, check the status unless that is None, and return the output."""
        wait_until(lambda: self.process.poll() is not None, lambda: self.output, timeout)
        assert status in (None, self.process.returncode), self.output
        return self.output


class Host:
    def __init__(self, number, namespace, folder):
        self.name = f"node{number}"
        self.address = f"10.213.0.{number + 1}"
        self.namespace = namespace
        self.hosts_file = folder / f"{self.name}.hosts"
        self._folder = folder
        self._jobs = []

    def wrap(self, *command):
        enter = ["nsenter", f"--net=/run/netns/{self.namespace}", "unshare", "--mount", "--uts"]
        enter += ["env", f"TMPDIR={self._folder}"]  # killed processes leave files
        return [*enter, "sh", "-c", _ENTER, "sh", self.hosts_file, self.name, *command]

    def call(self, *command, **options):
        return call(*self.wrap(*command), **options)

    def start(self, *command, **options):
        log = self._folder / f"{self.name}.{len(self._jobs)}.log"
        self._jobs.append(Job(self.wrap(*command), log, **options))
        return self._jobs[-1]

    def pids(self):
        return [int(pid) for pid in call("ip", "netns", "pids", self.namespace).split()]

    def power_off(self):
        """End all of this host's processes without a warning."""
        for job in self._jobs:
            job.process.kill()
        while pids := self.pids():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.05)
        for job in self._jobs:
            job.process.wait()


@contextmanager
def two_hosts():
    with tempfile.TemporaryDirectory(prefix="pipeloom-hosts-") as folder:
        prefix = f"pipeloom-{secrets.token_hex(4)}"
        hosts = []
        try:
            for number in range(2):
                call("ip", "netns", "add", f"{prefix}-{number}")
                hosts.append(Host(number, f"{prefix}-{number}", Path(folder)))
            _connect(*hosts)
            yield hosts
        finally:
            for host in hosts:
                host.power_off()
                call("ip", "netns", "delete", host.namespace)


def _connect(*hosts):
    ends = [("eth0", "netns", host.namespace) for host in hosts]
    call("ip", "link", "add", *ends[0], "type", "veth", "peer", "name", *ends[1])
    names = "127.0.0.1 localhost\n" + "".join(f"{host.address} {host.name}\n" for host in hosts)
    for host in hosts:
        host.hosts_file.write_text(names)
        host.hosts_file.chmod(0o644)
        call("ip", "-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "eth0")
        for link in ("lo", "eth0"):
            call("ip", "-n", host.namespace, "link", "set", link, "up")
