"""Nodes reach each other on ports that the kernel picks, at the address that the backend will use.

An open MASTER_PORT proves nothing about those. This needs no process group, so a fault here is named in seconds,
where the backend itself would hang.
"""

if __name__ == "__main__":
    from _alone import run_alone

    run_alone(__file__)

from dataclasses import asdict

from preflight.host import addresses, software
from preflight.host.reachability import Listener
from preflight.runner.context import Context
from preflight.runner.mesh import Mesh


def probe(ctx: Context) -> None:
    if ctx.seat.index_on_node != 0:
        return

    with ctx.step(f"find the address that {ctx.backend} will use"):
        choice = addresses.nccl_choice(software.nccl_library()) if ctx.backend == "nccl" else addresses.gloo_choice()

    with Listener() as listener:
        mesh = Mesh(ctx.seat, lambda: ctx.store, choice, listener, ctx.progress)
        with ctx.step("connect to the other nodes"):
            all_connected = mesh.dial_peers()
        if not all_connected:
            with ctx.step("try again, and try the other interfaces"):
                mesh.look_closer()

    ctx.record("network", asdict(mesh.survey))
    ctx.record(
        "node",
        {
            "address": ",".join(address.ip for address in choice.addresses) or None,
            "interface": ",".join(address.interface for address in choice.addresses) or None,
            "connecting_interfaces": mesh.survey.connecting,
        },
    )
