"""Thousands of supervisors in one process, for scale.py.

Each has its own connection to a real TCPStore and the real Mailbox. It has no workers: it answers each order with
the records that a real rank sends, filled in from a small real run.
"""

import asyncio
from dataclasses import asdict

from preflight.diagnose.network.facts import Address, Choice, Survey
from preflight.diagnose.rendezvous import Arrival
from preflight.runner.mail import Mailbox, inbox_of
from preflight.runner.mesh import peers_of
from preflight.runner.seats import Place
from preflight.runner.store import Store

RANKS_PER_NODE = 8
FAULTY_LAYER = "ddp"
_CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4711"
_STACK = [f"/opt/env/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py:{n} in f" for n in range(6)]


def node_of(rank):
    return f"gpu{rank // RANKS_PER_NODE:04}"


def culprit(size):
    return size * 2 // 3


def missing_nodes(size, scenario):
    return (
        {node_of(rank) for rank in range(RANKS_PER_NODE, size, 100 * RANKS_PER_NODE)}
        if scenario == "missing"
        else set()
    )


class Rank:
    def __init__(self, number, size, scenario, sample):
        self.number, self.size, self.scenario, self.sample = number, size, scenario, sample
        self.seats, self.layer = {}, None

    async def live(self, port, turn):
        async with turn:
            store = await Store.connect("127.0.0.1", port, 120)
        mailbox = Mailbox(store, f"{self.number:016x}", inbox_of(self.number))
        arrival = Arrival(f"{self.number:016x}", node_of(self.number), self.number, self.size, address="127.0.0.1")
        mailbox.post("hello", arrival=vars(arrival))
        while True:
            order = await mailbox.next_order(600)
            match kind := order["kind"]:
                case "start":
                    self.seats[order["group"]] = order["common"] | Place(*order["own"][0])._asdict()
                case "run":
                    self.layer = order["layer"]
                    if (evidence := self.evidence(order["group"]))["state"] != "running":
                        mailbox.post("result", group=order["group"], ranks=[evidence])
                case "ping":
                    mailbox.post("pong", group=order["group"])
                case "halt":
                    mailbox.post("halted", group=order["group"], ranks=[self.evidence(order["group"])])
                case "end":
                    mailbox.post("ended", group=order["group"], clean=True)
                case "verdict" | "leave":
                    mailbox.post("answer", to=kind)
                    if kind == "leave":
                        return order["exit_code"], store

    def evidence(self, group):
        seen = {"rank": self.number, "steps": 3}
        if self.layer != FAULTY_LAYER or self.scenario not in ("crash", "hang"):
            records = self.records(self.seats[group])
            return seen | {"state": "done"} | ({"records": records} if records else {})
        seen["step"] = "training step 1"
        if self.number == culprit(self.size):
            stuck = {"state": "running", "collectives": {"entered": 6, "pending": None}}
            fate = stuck if self.scenario == "hang" else {"state": "died", "exit_code": -11}
            return seen | fate | {"stack": ["/home/train.py:1 in step"]}
        if self.scenario == "crash" and abs(self.number - culprit(self.size)) < 64:
            return seen | {"state": "raised", "error": _CLOSED, "stack": _STACK, "output": [*_STACK, _CLOSED]}
        pending = {"name": "all_reduce", "number": 7, "default_group": True, "sizes": [[4096]]}
        return seen | {"state": "running", "stack": _STACK, "collectives": {"entered": 7, "pending": pending}}

    def records(self, seat):
        node, speaks = self.sample["nodes"][0]["environment"], seat["index_on_node"] == 0
        timings = [
            {**{key: row[key] for key in ("collective", "scope", "bytes", "seconds")}, "ranks": seat["world_size"]}
            for row in self.sample["bandwidth"]
        ]
        match self.layer:
            case "rendezvous":
                return {"connect_seconds": 0.0123456789012}
            case "device" if speaks:
                return {"node": {"rdma": []}}
            case "environment":
                software = {name: node[name] for name in ("python", "torch", "cuda", "nccl")}
                return {"software": software, "settings": node["settings"]} | ({"node": node} if speaks else {})
            case "network" if speaks:
                index = seat["node_index"]
                address = Address("eth0", f"198.18.{index // 250}.{index % 250 + 1}")
                survey = Survey(index, Choice([address], "hostname"), peers_of(index, seat["node_count"]), [address.ip])
                return {"network": asdict(survey), "node": {"address": address.ip, "interface": "eth0"}}
            case "all_reduce" if speaks:
                return {"rdma_ports": []} | ({} if seat["rank"] else {"timings": timings})
            case "speed" if seat["rank"] == 0:
                return {"timings": timings[-1:]}
        return {}


async def simulate(port, size, scenario, sample):
    """The exit codes that the ranks heard."""
    absent, turn = missing_nodes(size, scenario), asyncio.Semaphore(100)
    ranks = [Rank(number, size, scenario, sample) for number in range(size) if node_of(number) not in absent]
    ends = await asyncio.gather(*(rank.live(port, turn) for rank in ranks))
    await asyncio.sleep(0.1)  # for the last answers to leave
    return {code for code, _ in ends}
