"""Brings the ranks together in one process group, or says in bounded time who is missing."""

import ipaddress
import os
import secrets
import socket
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from conf.errors import UserError
from parallel.mesh import NO_TIMEOUT
from training.placement import Placement

_POLL_S = 0.02
_ADVICE = (
    "Start all nodes with the same settings and rendezvous, each with its own node rank, "
    "within launch.join_timeout_s."
)


def join(placement: Placement, device: torch.device, node_folder: Path, timeout_s: float) -> None:
    _choose_interface(placement)
    if placement.address is None:
        store: dist.Store = dist.FileStore(str(node_folder / "store"))
    else:
        store = _Meeting(placement, placement.address, timeout_s).attend()
    store.set_timeout(timedelta(seconds=timeout_s))
    dist.init_process_group(
        dist.get_default_backend_for_device(device),
        store=store,
        rank=placement.rank,
        world_size=placement.world_size,
        timeout=NO_TIMEOUT,
    )


class _Meeting:
    """A store can hold the keys of an attempt that failed, so each attempt gets a fresh prefix.

    Each rank leaves a random greeting. Rank 0 answers it with the prefix, under which the rank
    signs. Only a rank that is alive now can sign, and rank 0 opens once all have.
    """

    def __init__(self, placement: Placement, address: tuple[str, int], timeout_s: float) -> None:
        self.rank, self.size = placement.rank, placement.world_size
        self.ours = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        self.alone = placement.local_size == placement.world_size
        self.host, self.port = ("127.0.0.1", address[1]) if self.alone and self.ours else address
        self.timeout_s, self.deadline = timeout_s, time.monotonic() + timeout_s

    def attend(self) -> dist.Store:
        if self.rank == 0:
            return self._lead(self._listen() if self.ours else self._connect())
        while True:
            with suppress(dist.DistError):  # the failed attempt's store has just gone
                return self._follow(self._connect())
            self._pause(f"the rendezvous at {self.host}:{self.port} keeps breaking off")

    def _lead(self, store: dist.Store) -> dist.Store:
        prefix = secrets.token_hex(8)
        store.set("world_size", str(self.size))
        fresh = dist.PrefixStore(prefix, store)
        missing = list(range(1, self.size))
        while missing := [rank for rank in missing if not fresh.check([f"signed/{rank}"])]:
            for rank in missing:
                if store.check([f"greeting/{rank}"]):
                    store.set(f"answer/{store.get(f'greeting/{rank}').decode()}", prefix)
            if store.check(["refusal"]):
                raise UserError(store.get("refusal").decode())
            absent = ", ".join(map(str, missing[:16])) + ", ..." * (len(missing) > 16)
            self._pause(f"rank(s) {absent} of {self.size} did not join at {self.host}:{self.port}")
        fresh.set("open", "")
        return fresh

    def _follow(self, store: dist.Store) -> dist.Store:
        if self.ours and (size := int(store.get("world_size"))) != self.size:
            refusal = (
                f"rank {self.rank} expects a world of {self.size} ranks, and rank 0 one of {size}\n"
                "Give all nodes the same launch.nnodes and parallel.pp, dp and tp."
            )
            store.set("refusal", refusal)
            raise UserError(refusal)
        greeting = secrets.token_hex(8)
        store.set(f"greeting/{self.rank}", greeting)
        while not store.check([f"answer/{greeting}"]):
            self._pause(
                f"rank 0 did not admit rank {self.rank}; another process may have that rank"
            )
        fresh = dist.PrefixStore(store.get(f"answer/{greeting}").decode(), store)
        fresh.set(f"signed/{self.rank}", "")
        while not fresh.check(["open"]):
            self._pause(f"not all {self.size} ranks joined at {self.host}:{self.port}")
        return fresh

    def _listen(self) -> dist.Store:
        try:
            if self.alone or not socket.has_dualstack_ipv6():
                listener = socket.create_server(("127.0.0.1" if self.alone else "", self.port))
            else:
                listener = socket.create_server(
                    ("", self.port), family=socket.AF_INET6, dualstack_ipv6=True
                )
        except OSError as error:
            raise UserError(
                f"rank 0 cannot listen on port {self.port}: {os.strerror(error.errno or 0)}\n"
                "Choose a free port in launch.rendezvous, and give only one node the node rank 0."
            ) from error
        return dist.TCPStore(
            "127.0.0.1",
            self.port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    def _connect(self) -> dist.Store:
        # Asking first keeps torch from logging a stack trace for each refused attempt.
        while True:
            try:
                socket.create_connection((self.host, self.port), timeout=3).close()
                return dist.TCPStore(self.host, self.port, timeout=timedelta(seconds=10))
            except OSError as error:
                self._pause(f"cannot reach the rendezvous at {self.host}:{self.port}: {error}", 0.2)

    def _pause(self, problem: str, seconds: float = _POLL_S) -> None:
        if time.monotonic() > self.deadline:
            raise UserError(f"after {self.timeout_s:g} s, {problem}\n{_ADVICE}")
        time.sleep(seconds)


def _choose_interface(placement: Placement) -> None:
    """One node stays on loopback. Gloo's own choice, the host name's address, is often that too."""
    if placement.local_size == placement.world_size:
        os.environ.update(GLOO_SOCKET_IFNAME=_loopback(), NCCL_SOCKET_IFNAME=_loopback())
    elif placement.address and (interface := _interface_towards(placement.address)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _interface_towards(address: tuple[str, int]) -> str | None:
    try:
        family, _, _, _, target = socket.getaddrinfo(*address, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # sends nothing; it only picks the route
            own = probe.getsockname()[0]
    except OSError:
        return None
    # A node's own name may point to loopback, which says nothing about where the others are.
    if ipaddress.ip_address(own).is_loopback and address[0] not in ("localhost", own):
        return None
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, held in interfaces if own in (a.address for a in held)), None)


def _loopback() -> str:
    return "lo0" if sys.platform == "darwin" else "lo"
