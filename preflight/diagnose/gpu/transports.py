"""How NCCL's data really travelled, judged once the all-reduce layer has sent some."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from preflight.diagnose import all_reduce
from preflight.diagnose.culprits import finding_on_nodes, usual
from preflight.diagnose.evidence import Judgement, LayerEvidence
from preflight.diagnose.gpu.rdma_ports import active, is_turned_off, name_port
from preflight.report.model import Finding
from preflight.words import count, name_nodes

_SOCKETS = "NET/Socket"
_GPUDIRECT = "/GDRDMA"
_MEANINGS = {"P2P": "P2P (GPU to GPU)", "SHM": "SHM (through host memory)", _SOCKETS: "TCP sockets"}


def used(evidence: LayerEvidence) -> list[str]:
    return sorted({transport for rank in evidence.ranks for transport in rank.nccl.get("transports", [])})


def judge(evidence: LayerEvidence) -> Judgement:
    if evidence.backend != "nccl":
        return Judgement()
    notes = [_note(evidence)] if len(evidence.ranks) > 1 else []  # one rank sends nothing
    return Judgement(warnings=[*_tcp_fallback(evidence), *_rising_errors(evidence)], notes=notes)


def _tcp_fallback(evidence: LayerEvidence) -> Iterator[Finding]:
    logs = {rank.node: rank.nccl for rank in evidence.ranks if _SOCKETS in rank.nccl.get("transports", [])}
    environments = {node: evidence.environments.get(node, {}) for node in logs}
    # With a node that has no RDMA in the job, TCP is the only way.
    if len(logs) < 2 or not all(active(one) and not is_turned_off(one) for one in environments.values()):
        return
    node = next(iter(logs))
    ports, settings = active(environments[node]), environments[node].get("settings") or {}
    seen = [f"active on {node}: {', '.join(map(name_port, ports[:8]))}" + (", ..." if ports[8:] else "")]
    if said := logs[node].get("no_rdma"):
        seen.append(f"NCCL said: {said}")
    if not any(port.get("accessible") for port in ports):
        seen.append("the job cannot open their files in /dev/infiniband")
    if "NCCL_IB_HCA" in settings:
        seen.append(f"NCCL_IB_HCA={settings['NCCL_IB_HCA']} limits which of them NCCL may use")
    summary = f"NCCL sends over TCP, though {name_nodes(logs)} have active RDMA ports"
    yield Finding(evidence.layer, "tcp_fallback", summary, nodes=list(logs), evidence=seen)


def _rising_errors(evidence: LayerEvidence) -> Iterator[Finding]:
    """The counters are cumulative, so only what they gained since the device layer counts."""
    troubles = []
    for rank, ports in evidence.recorded("rdma_ports"):
        earlier = {name_port(port): port for port in active(evidence.environments.get(rank.node, {}))}
        for port in ports:
            before = earlier.get(name_port(port), {}).get("counters", {})
            gains = {name: now - before[name] for name, now in port["counters"].items() if now > before.get(name, now)}
            if gains:
                listed = ", ".join(f"{name} +{gain}" for name, gain in gains.items())
                troubles.append((rank.node, f"RDMA port {name_port(port)} counted errors during the run: {listed}"))
    return finding_on_nodes(evidence.layer, "ib_fault", troubles, "RDMA ports counted errors during the run")


def _note(evidence: LayerEvidence) -> str:
    """Information, never a verdict: what is normal depends on much that we cannot see."""
    transports = used(evidence)
    if not transports:
        return "NCCL's log does not show which transports it used."
    environments = [evidence.environments.get(node, {}) for node in evidence.nodes]
    names = [_name(one, transports) for one in transports if one + _GPUDIRECT not in transports]
    chosen = next(filter(None, map(is_turned_off, environments)), None) if _SOCKETS in transports else None
    unaided = "NET/IB" in transports and not any(one.get("peer_memory_module") for one in environments)
    rates = [*_gpu_links(environments), *_network_links(evidence, transports)]
    largest = all_reduce.peak(all_reduce.bandwidths(evidence))
    return (
        (f"NCCL reached a bus bandwidth of {largest.busbw_gbps:.3g} GB/s over " if largest else "NCCL used ")
        + ", ".join(names)
        + (f", with {chosen} set" if chosen else "")
        + (f". The hardware reports {'; '.join(rates)}." if rates else ".")
        + (" No nvidia_peermem module is loaded, so GPUDirect depends on DMA-BUF." if unaided else "")
    )


def _name(transport: str, transports: list[str]) -> str:
    plain = transport.removesuffix(_GPUDIRECT)
    if plain != transport:
        return f"{plain} with GPUDirect" + (" on some paths" if plain in transports else "")
    return f"{plain} without GPUDirect" if plain == "NET/IB" else _MEANINGS.get(plain, plain)


def _gpu_links(environments: list[dict[str, Any]]) -> Iterator[str]:
    gpus = [gpu for environment in environments for gpu in environment.get("gpus") or []]
    if nvlinks := usual(gpu.get("nvlinks") or 0 for gpu in gpus):
        speed = usual(gpu.get("nvlink_mb_per_second") or 0 for gpu in gpus) / 1000
        yield f"{count(nvlinks, 'NVLink')} per GPU" + (f" ({nvlinks * speed:.0f} GB/s each way)" if speed else "")
    generation, width = (usual(gpu.get(key) or 0 for gpu in gpus) for key in ("pcie_max_generation", "pcie_max_width"))
    if generation and width:
        yield f"PCIe up to gen {generation} x{width}"


def _network_links(evidence: LayerEvidence, transports: list[str]) -> Iterator[str]:
    """Those that most nodes have, of the ones that NCCL listed."""
    if not any("NET/" in transport for transport in transports):
        return
    logs = {rank.node: rank.nccl for rank in evidence.ranks if rank.nccl}
    per_node = Counter(_links_of(evidence.environments.get(node, {}), log) for node, log in logs.items())
    if links := per_node.most_common(1)[0][0]:
        listed = " and ".join(f"{number} x {gbps:g} Gb/s {kind}" for (gbps, kind), number in Counter(links).items())
        yield f"{listed} per node ({sum(gbps for gbps, _ in links) / 8:.3g} GB/s each way)"


def _links_of(environment: dict[str, Any], log: dict[str, Any]) -> tuple[tuple[float, str], ...]:
    if log.get("network") == "Socket":
        interfaces = [one for one in environment.get("interfaces") or [] if one["name"] in log.get("interfaces", [])]
        return tuple((one["speed_mbps"] / 1000, one["name"]) for one in interfaces if one.get("speed_mbps"))
    ports = [port for port in active(environment) if port.get("rate_gbps")]
    if listed := log.get("rdma_ports"):  # a plugin lists none
        ports = [port for port in ports if name_port(port) in listed]
    kinds = {"InfiniBand": "InfiniBand", "Ethernet": "RoCE"}
    return tuple(sorted((port["rate_gbps"], kinds.get(port["link_layer"], "RDMA")) for port in ports))
