"""Of everything that went wrong, finds what went wrong by itself.

Lines are in order only within a file, and not always there. So order decides between events of one process, and
between processes a fault of one's own beats a failed connection, which beats having lost a peer.
"""

import enum
from collections import defaultdict

from preflight.diagnose.signatures import Kind
from preflight.explain.facts import Event, Facts
from preflight.explain.identity import same_process

# A dead peer gives these too, so the rank that reports one is never blamed.
PATH_CAUSES = {"ib_fault", "blocked_ports", "link_down", "loopback_hostname", "wrong_interface", "master_unreachable"}
_STOPS = {"preempted", "external_signal"}
_LINES_THAT_SHOW_LIFE = 3


class Tier(enum.IntEnum):
    NAMED_FAULT = enum.auto()
    OWN_FAULT = enum.auto()
    NAMED_PATH = enum.auto()
    PATH = enum.auto()
    ABSENCE = enum.auto()
    TIMEOUT = enum.auto()
    STOP = enum.auto()
    LOST_PEER = enum.auto()
    SUSPICION = enum.auto()
    UNEXPLAINED = enum.auto()
    BARE_EXIT = enum.auto()


def tier(event: Event) -> Tier:
    if event.kind is Kind.VAGUE:
        if event.exit_code is not None or event.signature.says.startswith("A process failed"):
            return Tier.BARE_EXIT
        return Tier.UNEXPLAINED if event.cause == "unknown" else Tier.SUSPICION
    if event.cause in _STOPS:
        return Tier.STOP
    if event.kind is Kind.SYMPTOM:
        if event.cause == "peer_died":
            return Tier.LOST_PEER
        return Tier.ABSENCE if event.signature.layer == "rendezvous" else Tier.TIMEOUT
    if event.cause in PATH_CAUSES:
        return Tier.NAMED_PATH if event.kind is Kind.FAULT else Tier.PATH
    return Tier.NAMED_FAULT if event.kind is Kind.FAULT else Tier.OWN_FAULT


def standing(facts: Facts) -> list[Event]:
    """The failures that the job did not outlive."""
    failures = [event for event in facts.events if event.kind < Kind.HINT]
    lasting = [event for event in failures if not outlived(facts, event)]
    if lasting and all(tier(event) >= Tier.UNEXPLAINED for event in lasting):
        # Buffered output can put old progress after an error. With nothing else to explain a death, the error counts.
        return [
            event
            for event in failures
            if event in lasting or facts.logs[event.line.file].progress < event.progress + 50
        ]
    return lasting


def outlived(facts: Facts, event: Event) -> bool:
    log = facts.logs[event.line.file]
    finished = log.finish_line > event.line.number
    if event.exit_code is not None or event.cause in ("collective_timeout", "native_crash", "gpu_hardware"):
        return False
    if event.kind is Kind.FAULT and event.cause in ("preempted", "host_out_of_memory") and not event.exception:
        return False
    if event.fatal or event.cause in _STOPS:
        return False
    return finished or log.progress - event.progress >= _LINES_THAT_SHOW_LIFE


def roots(events: list[Event]) -> list[Event]:
    """The events that no earlier one accounts for, the most telling first."""
    by_file: dict[str, list[Event]] = defaultdict(list)
    for event in events:
        by_file[event.line.file].append(event)
    kept = [event for of_file in by_file.values() for event in _unprovoked(of_file)]
    reasons = [event for event in events if event.cause == "preempted"]
    if reasons and all(tier(event) >= Tier.STOP for event in kept):
        return reasons  # the scheduler's word explains every signal and lost peer, in any order
    return sorted(kept, key=_precedence)


def _precedence(event: Event) -> tuple[Tier, bool, bool, int]:
    # Among bare exits, a signal says more than exit code 1; but SIGTERM is how launchers clear up.
    late = event.cause == "unknown" if tier(event) is Tier.BARE_EXIT else False
    cleared_up = event.exit_code == -15
    return tier(event), cleared_up, late, event.order


def _unprovoked(events: list[Event]) -> list[Event]:
    """Of one file's events, those that do not follow from one above them."""
    if tier(events[0]) is Tier.STOP:
        return [event for event in events if tier(event) is Tier.STOP or _is_the_kernels_word(event)]
    kept: list[Event] = []
    firsts: dict[Tier, Event] = {}
    troubled: set[object] = set()
    previous: Event | None = None
    ended = False  # a launcher has seen a process end since the first fault
    for event in events:
        level = tier(event)
        if not _follows(event, level, firsts, previous, bool(troubled & _names(event)), ended):
            kept.append(event)
            firsts.setdefault(level, event)
        if level <= Tier.SUSPICION and event.exit_code is None and not _may_be(event, firsts.get(Tier.OWN_FAULT)):
            troubled |= _names(event)
        ended |= bool(event.launcher) and event.launcher != "spawn" and Tier.OWN_FAULT in firsts
        previous = event
    return kept


def _follows(
    event: Event, level: Tier, firsts: dict[Tier, Event], previous: Event | None, troubled: bool, ended: bool
) -> bool:
    if level is Tier.STOP:  # srun cancels a step when a task fails, and people press Ctrl-C on a hang
        return any(above is not Tier.STOP and first.exit_code != -15 for above, first in firsts.items())
    if level is Tier.TIMEOUT:
        return Tier.LOST_PEER in firsts and Tier.TIMEOUT not in firsts and event.cause != "collective_timeout"
    if level in (Tier.NAMED_PATH, Tier.PATH):  # the store, or the peer, was there and has gone
        return event.kind is Kind.GENERAL and (Tier.TIMEOUT in firsts or _lost_the_store(event, firsts))
    if level is Tier.NAMED_FAULT:
        first = firsts.get(Tier.OWN_FAULT)
        uncaught = first and first.fatal and first.cause == "user_exception" and Tier.NAMED_FAULT not in firsts
        return bool(first and uncaught and (ended or same_process(first.line, event.line) is False))
    if level is not Tier.OWN_FAULT:
        return False
    if troubled or (event.chained and previous and previous.cause not in ("user_exception", "unknown")):
        return True
    if event.cause in ("native_crash", "host_out_of_memory") and event.exit_code is not None:
        return False
    # Frameworks wrap an error in one of their own, and CUDA calls fail once NCCL has been aborted.
    return any(
        same_process(first.line, event.line) is None and not (event.fatal and above is Tier.LOST_PEER)
        for above, first in firsts.items()
        if Tier.NAMED_PATH <= above <= Tier.UNEXPLAINED
        and (above is not Tier.UNEXPLAINED or event.cause == "user_exception")
    )


def _lost_the_store(event: Event, firsts: dict[Tier, Event]) -> bool:
    return event.cause == "master_unreachable" and Tier.LOST_PEER in firsts


def _may_be(event: Event, own_fault: Event | None) -> bool:
    """Whether the event is one more line about the same kind of fault."""
    return bool(own_fault and event.cause == own_fault.cause)


def _is_the_kernels_word(event: Event) -> bool:
    return event.cause == "host_out_of_memory" and event.kind is Kind.FAULT and not event.exception


def _names(event: Event) -> set[object]:
    line = event.line
    return ({("rank", line.rank)} if line.rank is not None else set()) | ({("pid", line.pid)} if line.pid else set())
