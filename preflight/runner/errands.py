"""Short jobs that a supervisor has done in a fork, because they need torch or may crash."""

import contextlib
import ctypes
import os
import resource
import signal
import socket
import struct

import torch.distributed as dist

from preflight.runner.forkserver import Channel, ignore_launcher_signals


def host_store(channel: Channel, port: int, marks: dict[str, str]) -> None:
    ignore_launcher_signals()
    with contextlib.suppress(ValueError, OSError):  # two connections a rank soon pass the usual 1,024
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # The server asks DNS for each client's name, only to log it, and serves nobody while it waits.
    with contextlib.suppress(AttributeError):  # not glibc
        ctypes.CDLL(None)["__nss_configure_lookup"](b"hosts", b"files")
    try:
        store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    except RuntimeError as error:
        channel.send({"event": "answer", "error": str(error).partition("\n")[0]})
        return
    _leave_no_time_wait()
    for key, value in marks.items():
        store.set(key, value)
        store.get(key)  # `set` does not wait
    channel.send({"event": "answer", "port": store.port})
    while True:
        signal.pause()


def _leave_no_time_wait() -> None:
    """So that the job can bind the port at once. Connections inherit this from the listener, which torch hides."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as each:
            each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def count_gpus(channel: Channel) -> None:
    from preflight.host.cuda import visible_count

    channel.send({"event": "answer", "count": visible_count()})


def parse_torchrun(channel: Channel, module: str, arguments: list[str]) -> None:
    from preflight.launch.torchrun_parser import parse

    try:
        channel.send({"event": "answer", "launch": parse(module, arguments)})
    except ValueError as error:
        channel.send({"event": "answer", "error": str(error)})
