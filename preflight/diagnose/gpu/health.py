"""What NVML's readings and the matmul's times say of each GPU. Proven faults fail, and doubts only warn."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import median_low
from typing import Any

from preflight.diagnose.culprits import spare, usual
from preflight.diagnose.evidence import Judgement, LayerEvidence
from preflight.diagnose.gpu.naming import holders, name_gpu
from preflight.diagnose.gpu.used import UsedGpu, finding_about
from preflight.report.model import Finding
from preflight.words import count, duration, first_lines, name_nodes

# Sound GPUs of one model differ a little, with their silicon and their power caps.
_SLOW_FACTOR = 1.5
_BUSY_SHARE = 0.25
# The rest, such as 13, 31, 43 and 45, are mostly some program's own bug.
_HARDWARE_XIDS = {48, 61, 62, 63, 64, 74, 79, 92, 94, 95, 119, 120, 140, 143, 149}
_BRIDGE_IS_OPTIONAL = re.compile(r"GeForce|TITAN|RTX|Quadro|PCIe|NVL|\bA[34]0\b", re.IGNORECASE)


def judge(evidence: LayerEvidence, gpus: list[UsedGpu]) -> Judgement:
    judgement = Judgement()
    # Where CUDA itself ran into the fault, the rank has already said so.
    unreported = [gpu for gpu in gpus if all(rank.cause != "gpu_hardware" for rank in gpu.ranks)]
    broken = _troubles(unreported, lambda gpu: " and ".join(_faults(gpu.facts)))
    if broken:
        failure = finding_about("gpu_hardware", broken, "report hardware faults")
        failure.exclude = spare(evidence, failure.nodes)
        judgement.failures.append(failure)

    working = [gpu for gpu in gpus if gpu not in broken and all(rank.state == "done" for rank in gpu.ranks)]
    judgement.warnings += _doubts(evidence, working)
    _judge_the_unused(evidence, gpus, judgement)
    return judgement


def _troubles(gpus: list[UsedGpu], check: Callable[[UsedGpu], str | None]) -> dict[UsedGpu, str]:
    return {gpu: trouble for gpu in gpus if (trouble := check(gpu))}


def _faults(facts: dict[str, Any]) -> Iterator[str]:
    if facts.get("error") == "lost":
        yield "has fallen off the bus"
    if errors := facts.get("uncorrected_ecc_errors"):
        yield f"has had {count(errors, 'uncorrected ECC error')} since the driver was loaded"
    if facts.get("remap_failed"):
        yield "has failed to remap a bad row of memory"
    if facts.get("recovery_action") == "reboot":
        yield "needs its node rebooted"
    elif facts.get("recovery_action") == "reset" or facts.get("error") == "reset_required":
        yield "needs a reset"


def _doubts(evidence: LayerEvidence, gpus: list[UsedGpu]) -> Iterator[Finding]:
    peers: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for gpu in gpus:
        if not gpu.facts.get("mig"):  # MIG turns NVLink off
            peers[gpu.model].append(gpu.facts)
    links = {model: usual(one["nvlinks"] for one in like if "nvlinks" in one) for model, like in peers.items()}
    widths = {model: _width_of_most(like) for model, like in peers.items()}

    slow = _slow(gpus)
    checks: list[tuple[str, str, Callable[[UsedGpu], str | None]]] = [
        ("slow_device", "are much slower than others of their model", slow.get),
        ("gpu_busy", "are in use by other processes", _in_use),
        ("fabric_manager", "work, but have not joined the NVLink fabric", _outside_the_fabric),
        ("gpu_degraded", "slow down under load", lambda gpu: None if gpu in slow else _slowdown(gpu)),
        ("gpu_degraded", "have narrow PCIe links", lambda gpu: _narrow_link(gpu, widths.get(gpu.model, 0))),
        ("gpu_degraded", "lack some NVLinks", lambda gpu: _missing_nvlinks(gpu, links.get(gpu.model, 0))),
        ("gpu_degraded", "await maintenance", _awaits_maintenance),
        ("gpu_degraded", "have logged Xid errors", lambda gpu: _xids(gpu, evidence.environments.get(gpu.node, {}))),
    ]
    for cause, of_several, check in checks:
        if troubles := _troubles(gpus, check):
            yield finding_about(cause, troubles, of_several)


def _slow(gpus: list[UsedGpu]) -> dict[UsedGpu, str]:
    like: dict[object, dict[UsedGpu, float]] = defaultdict(dict)
    for gpu in gpus:
        shared = len(gpu.ranks) > 1 or gpu.facts.get("processes") or _in_use(gpu)
        if len(gpu.rounds) > 1 and not shared:
            # Its best round: to be named, a GPU must be slow every time. MIG instances differ in multiprocessors.
            like[gpu.model, gpu.facts.get("multiprocessors")][gpu] = min(one["seconds"] for one in gpu.rounds)
    slow = {}
    for seconds in like.values():
        typical = median_low(seconds.values())
        for gpu, taken in seconds.items():
            if taken > _SLOW_FACTOR * typical:
                slow[gpu] = (
                    f"takes {duration(taken)} for a matmul that takes {duration(typical)} on a typical {gpu.model} "
                    "of this job, also when measured again" + (f", and {why}" if (why := _slowdown(gpu)) else "")
                )
    return slow


def _in_use(gpu: UsedGpu) -> str | None:
    if len(gpu.ranks) > 1 or gpu.facts.get("mig"):  # the memory may be our own ranks', or other instances'
        return None
    processes, total = gpu.facts.get("processes"), gpu.facts.get("memory_bytes")
    if not total or (processes and sum(one["memory_bytes"] or 0 for one in processes) < _BUSY_SHARE * total):
        return None
    return f"is already in use: {held}" if (held := holders(gpu.facts)) else None


def _outside_the_fabric(gpu: UsedGpu) -> str | None:
    state = gpu.facts.get("fabric")
    if state in (None, "ready") or gpu.facts.get("mig"):
        return None
    return f"works, but has not joined the NVLink fabric (its state: {state})"


def _slowdown(gpu: UsedGpu) -> str | None:
    if not gpu.rounds or not all(one.get("slowdowns") for one in gpu.rounds):
        return None
    last = gpu.rounds[-1]
    heat = f" at {last['temperature_c']} C" if last.get("temperature_c") else ""
    return f"reports a slowdown under load ({', '.join(last['slowdowns'])}){heat}"


def _full_width(facts: dict[str, Any]) -> int:
    return min(filter(None, map(facts.get, ("pcie_max_width", "pcie_slot_width"))), default=0)


def _width_of_most(like: list[dict[str, Any]]) -> int:
    """NVML's maximum can be that of a wrong slot, so peers are asked too, if a clear majority of them agree."""
    widths = [_full_width(one) for one in like]
    return usual(widths) if widths.count(usual(widths)) >= 0.75 * len(widths) else 0


def _narrow_link(gpu: UsedGpu, of_peers: int) -> str | None:
    width = max((one.get("pcie_width") or 0 for one in gpu.rounds), default=0)
    if not width or "GeForce" in gpu.model:  # desktop boards share out their lanes by design
        return None
    if width < (own := _full_width(gpu.facts)):
        return f"has a PCIe link of x{width} under load, and should have x{own}"
    if width < of_peers:
        return f"has a PCIe link of x{width} under load, where most of its model have x{of_peers}"
    return None


def _missing_nvlinks(gpu: UsedGpu, of_peers: int) -> str | None:
    active = gpu.facts.get("nvlinks")
    if active is None or active >= of_peers or gpu.facts.get("mig"):
        return None
    if active == 0 and _BRIDGE_IS_OPTIONAL.search(gpu.model):
        return None
    return f"has {count(active, 'active NVLink')}, where others of its model have {of_peers}"


def _awaits_maintenance(gpu: UsedGpu) -> str | None:
    if gpu.facts.get("remap_pending"):
        return "has bad memory that will be remapped at its next reset"
    action = gpu.facts.get("recovery_action")
    return {"drain": "asks for its peer-to-peer traffic to be drained", "imex": "asks for IMEX to be recovered"}.get(
        action or ""
    )


def _xids(gpu: UsedGpu, environment: dict[str, Any]) -> str | None:
    logged = sorted(_HARDWARE_XIDS.intersection((environment.get("xids") or {}).get(gpu.facts.get("pci"), [])))
    return f"has logged Xid {', '.join(map(str, logged))} within the last hour" if logged else None


def _judge_the_unused(evidence: LayerEvidence, gpus: list[UsedGpu], judgement: Judgement) -> None:
    """Another job's GPU cannot fail ours. A lost one is worth a warning, since NCCL asks NVML about them all."""
    used = {(gpu.node, gpu.facts.get("pci")) for gpu in gpus}
    reported = {rank.node for rank in evidence.ranks if rank.cause == "gpu_hardware"}
    lost: list[tuple[str, str]] = []
    faulty = []
    for node in evidence.nodes:
        for facts in evidence.environments.get(node, {}).get("gpus") or []:
            if node in reported or (node, facts.get("pci")) in used or not (faults := " and ".join(_faults(facts))):
                continue
            line = f"{name_gpu(facts)} on {node} {faults}"
            if facts.get("error") == "lost":
                lost.append((node, line))
            else:
                faulty.append(line)
    if lost:
        nodes, lines = list(dict.fromkeys(node for node, _ in lost)), [line for _, line in lost]
        what = lines[0] if len(lost) == 1 else f"{len(lost)} GPUs on {name_nodes(nodes)} have fallen off the bus"
        why = "no rank uses a lost GPU, but NCCL looks at every GPU of a node when it starts"
        details = first_lines(lines) if len(lost) > 1 else []
        judgement.warnings.append(Finding("device", "gpu_hardware", what, nodes=nodes, evidence=[*details, why]))
    if faulty:
        more = f" ({count(len(faulty) - 1, 'more GPU')} with faults: see the report)" if faulty[1:] else ""
        judgement.notes.append(f"{faulty[0]}, but no rank is using it{more}.")
