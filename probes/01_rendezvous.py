"""The store answers torch's own client. The supervisors have already counted who arrived."""

if __name__ == "__main__":
    from _alone import run_alone

    run_alone(__file__)

import time

from preflight.runner.context import Context


def probe(ctx: Context) -> None:
    with ctx.step("connect to the store"):
        started = time.monotonic()
        store = ctx.store
        ctx.record("connect_seconds", time.monotonic() - started)

    with ctx.step("write and read a key"):
        store.set(f"arrived/{ctx.rank}", ctx.seat.node)
        answer = store.get(f"arrived/{ctx.rank}").decode()
        if answer != ctx.seat.node:
            raise ctx.fault("wrong_result", f"the store returned {answer!r} for {ctx.seat.node!r}")
