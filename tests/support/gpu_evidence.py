"""Handmade evidence of a healthy job on GPUs, for tests to spoil."""

from preflight.diagnose.evidence import LayerEvidence, RankEvidence

H100 = "NVIDIA H100 80GB HBM3"


def gpu(node, index):
    uuid = f"GPU-{node}-{index}"
    return {
        "uuid": uuid,
        "instance": uuid,
        "pci": f"0000:{index + 1}a:00.0",
        "serial": f"{node}{index}",
        "model": H100,
        "multiprocessors": 132,
        "memory_bytes": 80 * 2**30,
        "memory_used_bytes": 2**29,
        "processes": [],
        "nvlinks": 18,
        "nvlink_mb_per_second": 25000,
        "pcie_max_width": 16,
        "pcie_max_generation": 5,
        "nccl_host": node,
    }


def port(index):
    return {
        "device": f"mlx5_{index}",
        "port": 1,
        "state": "ACTIVE",
        "physical_state": "LinkUp",
        "rate_gbps": 400.0,
        "link_layer": "InfiniBand",
        "accessible": True,
        "counters": {"symbol_error": 5, "link_downed": 1},
    }


def job(gpus_by_node=(4, 4, 4), layer="device"):
    """Nodes n1, n2... with a rank for each GPU, and two InfiniBand ports each."""
    evidence = LayerEvidence(layer, "nccl", [])
    for number, count in enumerate(gpus_by_node, 1):
        node = f"n{number}"
        for index in range(count):
            rounds = [{"seconds": 2e-4, "slowdowns": [], "pcie_width": 16} for _ in range(2)]
            records = {"gpu": gpu(node, index), "rounds": rounds}
            evidence.ranks.append(RankEvidence(len(evidence.ranks), node, "done", records=records))
        evidence.environments[node] = {
            "nccl": "2.28.9",
            "settings": {},
            "limits": {"locked_memory": None},
            "interfaces": [{"name": "eth0", "speed_mbps": 25000}, {"name": "eth1", "speed_mbps": 1000}],
            "gpus": [gpu(node, index) for index in range(count)],
            "gpus_on_bus": count,
            "rdma": [port(0), port(1)],
        }
    return evidence


def causes(findings):
    return [(finding.cause, finding.nodes) for finding in findings]
