"""What the nodes of a job settle before any collective: their kind of device, and gloo's network interface."""

from __future__ import annotations

import contextlib
import ipaddress
import json
import os
import socket
from typing import NamedTuple

import psutil
import torch.distributed as dist
from loguru import logger

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


class Introduction(NamedTuple):
    """What a rank tells the others through the store."""

    device: str
    address: str | None  # From which it reaches the head node. None on that node, if its name is loopback there.


def address_towards(host: str) -> str | None:
    """This node's address on its route to the host, unless that is loopback. No packet is sent."""
    for family in (socket.AF_INET, socket.AF_INET6):
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, int(os.environ["MASTER_PORT"])))
            address = probe.getsockname()[0].partition("%")[0]
            return None if ipaddress.ip_address(address).is_loopback else address
    return None


def interface_with(address: str | None) -> str | None:
    """gloo takes an interface's first address, so one that also has a loopback address does not count."""
    for name, entries in psutil.net_if_addrs().items():
        addresses = {entry.address.partition("%")[0] for entry in entries}
        if address in addresses and addresses.isdisjoint({"127.0.0.1", "::1"}):
            return name
    return None


def introduce_ranks(store: dist.Store, rank: int, size: int, device: str) -> list[Introduction]:
    """Every rank's, on every rank."""
    one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    own = Introduction(device, None if one_node else address_towards(os.environ["MASTER_ADDR"]))
    store.set(f"introduction {rank}", json.dumps(own))
    keys = [f"introduction {other}" for other in range(size)]
    store.wait(keys)
    return [Introduction(*json.loads(text)) for text in store.multi_get(keys)]


def choose_gloo_interface(ranks: list[Introduction], rank: int) -> None:
    """By itself gloo binds to what the hostname resolves to, which on Debian and Ubuntu is loopback."""
    known = [other.address for other in ranks if other.address]
    if os.environ.get(GLOO_INTERFACE) or not known:  # With none known, all ranks are on one host.
        return
    address = ranks[rank].address or address_towards(known[0])
    if interface := interface_with(address):
        os.environ[GLOO_INTERFACE] = interface
        logger.debug(f"gloo uses {interface}, at {address}")
    else:
        logger.warning(f"No interface is known to reach the other nodes. If they cannot join, set {GLOO_INTERFACE}.")
