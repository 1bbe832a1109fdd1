"""The faults of the scorecard, and the right answer to each."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Fault:
    name: str
    layer: str
    cause: str
    culprits: set[str]  # the nodes that a right answer names, and no others
    telltale: str  # in the hand-written check's output, this counts as naming the cause
    damage: Callable = lambda lab: None
    planted: dict | None = None  # see tests.support.runs.plant
    hosts: int = 2
    c10d: bool = False
    env: dict = field(default_factory=dict)
    flags: dict = field(default_factory=dict)  # more for torchrun, by node; None for a node that never starts
    squatter: bool = False  # another program holds the master's port
    told_by: str | None = None  # the node that must give the verdict, if it is not the lead
    curable: bool = False  # by a setting, which must be proven


def planted(name, at, do, cause, telltale, layer=None, hosts=2):
    # On a 2-D mesh FSDP2 calls all_reduce too, and would meet that fault a layer early.
    fault = {"at": at, "do": do, "when": "node == 'node2' and '/fsdp/' not in callers"}
    return Fault(name, layer or at, cause, {"node2"}, telltale, planted=fault, hosts=hosts)


NOTHING = r"(?!)"
FAULTS = [
    Fault(
        "a node never starts", "rendezvous", "missing_ranks", set(), "clients joined", hosts=3, flags={"node3": None}
    ),
    Fault(
        *(
            "the master's name does not resolve",
            "rendezvous",
            "master_unresolvable",
            {"node2"},
            "cannot be retrieved .gai",
        ),
        damage=lambda lab: lab.forget_name("node2", "node1"),
        told_by="node2",
    ),
    Fault(
        *("the master's port is filtered", "rendezvous", "master_unreachable", set(), "trying to connect to"),
        damage=lambda lab: lab.block_port("node1", "drop", 29500),
        told_by="node2",
    ),
    Fault("the master's port is taken", "rendezvous", "port_in_use", {"node1"}, "EADDRINUSE", squatter=True),
    Fault(
        *("nodes disagree on the size", "rendezvous", "world_size_mismatch", {"node3"}, NOTHING),
        hosts=3,
        flags={"node3": ["--nnodes", 4]},
    ),
    Fault(
        *("two nodes have one node rank", "rendezvous", "duplicate_rank", {"node2", "node3"}, NOTHING),
        hosts=3,
        flags={"node3": ["--node-rank", 1]},
    ),
    Fault(
        *("a firewall before c10d's second port", "rendezvous", "blocked_ports", {"node1"}, "trying to connect to"),
        damage=lambda lab: lab.firewall("node1", "drop", [29500]),
        c10d=True,
    ),
    planted("another torch on one node", "import", "other_version", "version_mismatch", NOTHING, "environment", 3),
    Fault(
        *("a firewall drops", "network", "blocked_ports", {"node1"}, NOTHING),
        damage=lambda lab: lab.firewall("node1", "drop", [29500]),
    ),
    Fault(
        *("a firewall rejects", "network", "blocked_ports", {"node1"}, "Connection refused"),
        damage=lambda lab: lab.firewall("node1", "reject", [29500]),
    ),
    Fault(
        *("a host name on 127.0.1.1", "network", "loopback_hostname", {"node2"}, r"127\.0\.1\.1"),
        damage=lambda lab: lab.loopback_name("node2"),
        curable=True,
    ),
    Fault(
        *("the interface is docker0", "network", "wrong_interface", {"node1", "node2"}, "docker0"),
        damage=lambda lab: lab.docker_bridge(),
        env={"GLOO_SOCKET_IFNAME": "docker0"},
        curable=True,
    ),
    Fault(
        *("the interface is missing", "network", "wrong_interface", {"node1", "node2"}, "Unable to find address"),
        env={"GLOO_SOCKET_IFNAME": "ib0"},
        curable=True,
    ),
    Fault(
        *("an MTU black hole", "network", "mtu_black_hole", {"node2"}, NOTHING),
        damage=lambda lab: lab.mtu_black_hole("node2"),
        hosts=3,
    ),
    Fault(
        *("one pair cut off", "network", "link_down", {"node2", "node3"}, NOTHING),
        damage=lambda lab: lab.partition("node2", "node3"),
        hosts=3,
    ),
    planted("a segfault in set-up", "init_process_group", "segfault", "native_crash", "SIGSEGV", "process_group"),
    planted("SIGKILL", "broadcast", "SIGKILL", "external_signal", "SIGKILL"),
    planted("SIGSTOP", "broadcast", "SIGSTOP", "rank_stuck", NOTHING),
    planted("a model that differs", "ddp", "other_shape", "model_mismatch", "appears not to match"),
    planted("a NaN gradient", "ddp", "nan", "wrong_result", NOTHING),
    planted("a Python exception", "fully_shard", "raise", "user_exception", "a planted exception", "fsdp2"),
    planted("a rank stalls", "all_reduce", "stall", "rank_stuck", NOTHING),
    planted("one wrong element", "all_reduce", "wrong_element", "wrong_result", NOTHING),
    Fault(
        *("one slow node", "all_reduce", "slow_link", {"node3"}, NOTHING),
        damage=lambda lab: lab.limit_rate("node3", "200mbit"),
        hosts=4,
    ),
]
