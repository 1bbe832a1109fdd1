"""Reads a torchrun command line with torchrun's own code. Runs in a throw-away fork: sizing by GPU starts CUDA."""

import argparse
import importlib
import socket
from typing import Any, NoReturn

from torch.distributed import run
from torch.distributed.elastic.rendezvous import RendezvousParameters
from torch.distributed.elastic.rendezvous.utils import (
    _matches_machine_hostname,
    _parse_rendezvous_config,
    parse_rendezvous_endpoint,
)

_NO_SCRIPT = "no script was given"
_C10D_PORT = 29400


def parse(module: str, arguments: list[str]) -> dict[str, Any]:
    """Raises ValueError for what torchrun would refuse."""
    argparse.ArgumentParser.error = _refuse  # type: ignore[method-assign, assignment]
    args = importlib.import_module(module).parse_args([*arguments, _NO_SCRIPT])
    try:
        fewest, most = run.parse_min_max_nnodes(args.nnodes)
    except (RuntimeError, ValueError):
        fewest = most = 0
    if not 0 < fewest <= most:
        raise ValueError(f"--nnodes is {args.nnodes!r}, but must be N or MIN:MAX")
    launch = {
        "has_script": args.training_script != _NO_SCRIPT,
        "backend": "standalone" if args.standalone else args.rdzv_backend,
        "fewest_nodes": fewest,
        "nodes": most,
        "ranks": _ranks(args.nproc_per_node),
    }
    if launch["backend"] == "static":
        return launch | _static(args, most)
    return launch | _c10d(args, fewest, most) if launch["backend"] == "c10d" else launch


def _refuse(_: argparse.ArgumentParser, message: str) -> NoReturn:
    raise ValueError(message.replace(repr(_NO_SCRIPT), "nothing"))


def _ranks(nproc_per_node: str) -> int | None:
    """None if it asks for GPUs and none works, which is for the device layer to explain."""
    try:
        ranks: int = run.determine_local_world_size(nproc_per_node)
    except ValueError:
        if nproc_per_node == "gpu":
            return None
        raise
    if ranks < 1:
        raise ValueError(f"--nproc-per-node is {ranks}, but must be at least 1")
    return ranks


def _static(args: argparse.Namespace, nodes: int) -> dict[str, Any]:
    if not 0 <= args.node_rank < nodes:
        raise ValueError(f"--node-rank is {args.node_rank}, but must be less than --nnodes, which is {nodes}")
    host, port = args.master_addr.strip("[]"), args.master_port
    if args.rdzv_endpoint:
        host, port = parse_rendezvous_endpoint(args.rdzv_endpoint, default_port=-1)
    if port is None and nodes == 1:  # newer torch then takes any free port
        port = 0
    port = 29500 if port is None else port
    if not 0 <= port < 2**16:
        raise ValueError("the static rendezvous needs a port between 1 and 65535: give HOST:PORT or --master-port")
    return {"host": host, "port": port, "node_rank": args.node_rank}


def _c10d(args: argparse.Namespace, fewest: int, most: int) -> dict[str, Any]:
    config = _parse_rendezvous_config(args.rdzv_conf)
    if config.get("store_type", "tcp").strip().lower() != "tcp":
        return {"backend": "file"}
    host, port = parse_rendezvous_endpoint(args.rdzv_endpoint, default_port=_C10D_PORT)
    is_host = RendezvousParameters("c10d", args.rdzv_endpoint, args.rdzv_id, fewest, most, **config).get_as_bool(
        "is_host"
    )
    try:
        recognises = _matches_machine_hostname(host) if is_host is None else is_host
    except socket.gaierror:  # its own name does not resolve; torchrun dies of this
        return {"host": host, "port": port, "unresolvable": socket.gethostname()}
    return {
        "host": host,
        "port": port,
        "id": args.rdzv_id,
        "address": args.local_addr or socket.getfqdn(),
        "recognises": recognises,
    }
