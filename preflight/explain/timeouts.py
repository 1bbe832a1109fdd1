"""In a timeout: who is absent, who is behind, and whether operations or sizes differ."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable

from preflight.explain.facts import Diagnosis, Facts, Wait
from preflight.words import count, name_ranks

_BETWEEN_TWO = ("SEND", "RECV", "COALESCED")  # ranks are meant to differ in these
_AWAITS_RANK_0 = re.compile(
    r"\[(\d+)\] is setting up NCCL communicator and retrieving ncclUniqueId from \[0\].* key '0'"
)


def compare_ranks(facts: Facts, diagnosis: Diagnosis) -> None:
    if facts.latecomers:
        diagnosis.ranks = set(facts.latecomers)
        says = f"{name_ranks(diagnosis.ranks)} did not join the collective that the others waited in"
        diagnosis.revise("rank_stuck", says, [*facts.latecomers.values()][:1])
        return
    first = diagnosis.proof[0]
    if (awaits := _AWAITS_RANK_0.search(first.text)) and first.rank in (None, int(awaits[1])):
        diagnosis.revise("rank_stuck", "Ranks waited in vain for rank 0 to begin the first collective", [], "peer_died")
        diagnosis.ranks, diagnosis.layer = {0}, "process_group"
        return

    ranks = _comparable(facts)
    waiting = {rank: wait for rank, wait in ranks.items() if wait.sequence is not None}
    if not waiting:
        diagnosis.rival = "rank_stuck"
        diagnosis.requests.append("Get the log of every rank. One that reports no timeout is the likely culprit.")
        return
    for finds in (_different_calls, _not_enqueued, _absent, _different_counts, _all_alike):
        if finds(facts, diagnosis, ranks, waiting):
            return


def find_odd_one(facts: Facts, diagnosis: Diagnosis) -> None:
    """torch's own checks name two ranks at a time. With more of them heard, a majority may show."""
    usual, votes = Counter(facts.opinions.values()).most_common(1)[0] if facts.opinions else ("", 0)
    if votes > len(facts.opinions) - votes > 0:
        diagnosis.ranks = {rank for rank, opinion in facts.opinions.items() if opinion != usual}
        diagnosis.says += f"; the odd one out is {name_ranks(diagnosis.ranks)}"


def _comparable(facts: Facts) -> dict[int, Wait]:
    """The waits by global rank, if they are all in the group that holds everyone. Other groups count on their own."""
    waits = [wait for wait in facts.waits.values() if not (wait.operation or "").startswith(_BETWEEN_TWO)]
    groups = {wait.group for wait in waits if wait.group}
    in_default = [wait for wait in waits if wait.line.rank in (None, wait.group_rank)]
    timed_out = [wait for wait in facts.waits.values() if wait.sequence is not None]
    if len({wait.group for wait in timed_out if wait.group}) > 1 or not set(timed_out) <= set(in_default):
        return {}
    timed_out_group = next((wait.group for wait in timed_out if wait.group), None)
    if len(groups) > 1:  # dump notices come from the default group, whichever one timed out
        in_default = [wait for wait in in_default if wait.group in (None, timed_out_group)]
    return {wait.group_rank: wait for wait in sorted(in_default, key=lambda wait: wait.sequence is not None)}


def _different_calls(facts: Facts, diagnosis: Diagnosis, ranks: dict[int, Wait], waiting: dict[int, Wait]) -> bool:
    named = {rank: wait for rank, wait in waiting.items() if wait.operation}
    sized = {rank: wait for rank, wait in named.items() if wait.sizes and "ALLTOALL" not in str(wait.operation)}
    if len({wait.sequence for wait in waiting.values()}) > 1:
        return False
    for what, camps in (
        ("collectives", _camps(named, _operation)),
        ("sizes", _camps(sized, lambda wait: wait.sizes) if not _is_rooted(sized) else []),
    ):
        if len(camps) > 1:
            _blame_minority(diagnosis, "collective_mismatch", f"The ranks' {what} differ", camps, waiting)
            return True
    return False


def _not_enqueued(facts: Facts, diagnosis: Diagnosis, ranks: dict[int, Wait], waiting: dict[int, Wait]) -> bool:
    awaited = min(waiting.values(), key=lambda wait: wait.sequence or 0)
    behind = {
        rank: wait
        for rank, wait in ranks.items()
        if rank not in waiting and wait.enqueued is not None and wait.enqueued < (awaited.sequence or 0)
    }
    if behind:
        diagnosis.ranks = set(behind)
        says = f"{name_ranks(behind)} never started {_call(awaited)}, which {name_ranks(waiting)} waited in"
        diagnosis.revise("rank_stuck", says, [next(iter(behind.values())).line])
    return bool(behind)


def _absent(facts: Facts, diagnosis: Diagnosis, ranks: dict[int, Wait], waiting: dict[int, Wait]) -> bool:
    """A launcher ends ranks before all have spoken, and pastes are cut. So only a lone silence is telling."""
    exits = {event.line.pid for event in facts.events if event.launcher == "torchrun" and event.line.pid}
    started = len(exits | facts.stopped.keys())
    first_on_node = [
        line.rank - line.local_rank
        for line in (event.line for event in facts.events if event.launcher == "torchrun")
        if line.rank is not None and line.local_rank is not None
    ]
    lowest = min([0 if min(ranks) == 1 else min(ranks), *first_on_node])
    highest = max(*ranks, *facts.ranks, lowest + started - 1 if lowest in (0, *first_on_node) else 0)
    if not facts.all_waits_read or highest - lowest > 2 * len(ranks):
        return False
    absent = set(range(lowest, highest + 1)) - ranks.keys()
    complained = {event.line.rank for event in facts.events if event.signature.symptom}
    counted = started == highest + 1 - lowest or absent <= facts.ranks
    looks_whole = len(waiting) >= 3 and (highest % 4 == 3 or facts.any_exit)
    if not 0 < len(absent) <= max(1, len(ranks) // 15) or absent & complained or not (counted or looks_whole):
        return False
    diagnosis.ranks = absent
    wait = next(iter(waiting.values()))
    says = f"{name_ranks(absent)} reported no timeout while {name_ranks(waiting)} waited in {_call(wait)}"
    diagnosis.revise("rank_stuck", says, [], "collective_timeout")
    return True


def _different_counts(facts: Facts, diagnosis: Diagnosis, ranks: dict[int, Wait], waiting: dict[int, Wait]) -> bool:
    camps = _camps(waiting, lambda wait: wait.sequence)
    if len(camps) == 1:
        return False
    if len(set(map(_operation, waiting.values())) - {""}) > 1:
        _blame_minority(diagnosis, "collective_mismatch", "The ranks wait in different collectives", camps, waiting)
    else:
        _blame_minority(diagnosis, "collective_timeout", "The ranks are out of step", camps, waiting)
        slowest = min(wait.sequence or 0 for wait in waiting.values())
        diagnosis.ranks = {rank for rank in diagnosis.ranks if waiting[rank].sequence == slowest}
    diagnosis.rival = "collective_timeout" if diagnosis.cause == "collective_mismatch" else "collective_mismatch"
    return True


def _all_alike(facts: Facts, diagnosis: Diagnosis, ranks: dict[int, Wait], waiting: dict[int, Wait]) -> bool:
    wait = next(iter(waiting.values()))
    diagnosis.says = f"{name_ranks(waiting)} timed out in {_call(wait)}, and the logs show no rank at fault"
    diagnosis.rival = "rank_stuck"
    if (wait.sequence or 0) <= 1:
        diagnosis.remarks.append("This was the first collective, where NCCL opens its connections.")
        diagnosis.layer = "process_group"
        diagnosis.rival = "p2p_broken" if len(facts.hosts) <= 1 else "wrong_interface"
    diagnosis.requests.append(
        "If the job has other ranks, get their logs: one that reports no timeout held up the rest."
    )
    return True


def _camps(waiting: dict[int, Wait], opinion: Callable[[Wait], Hashable]) -> list[list[int]]:
    """The ranks that agree with each other, the largest camp first."""
    camps = defaultdict(list)
    for rank, wait in waiting.items():
        camps[opinion(wait)].append(rank)
    return sorted(camps.values(), key=len, reverse=True)


def _blame_minority(
    diagnosis: Diagnosis, cause: str, what: str, camps: list[list[int]], waits: dict[int, Wait]
) -> None:
    others = [rank for camp in camps[1:] for rank in camp]
    diagnosis.ranks = set(others) if len(camps[0]) > len(others) else set()
    places = "; ".join(f"{name_ranks(camp)} in {_call(waits[camp[0]])}" for camp in camps[:3])
    diagnosis.revise(cause, f"{what}: {places}", [waits[camp[0]].line for camp in camps[:3]])


def _operation(wait: Wait) -> str:
    return (wait.operation or "")[:10]  # the rest may have been cut off


def _is_rooted(waits: dict[int, Wait]) -> bool:
    """In a gather or a scatter, the root's buffer is larger by design."""
    return any(wait.operation in ("GATHER", "SCATTER") for wait in waits.values())


def _call(wait: Wait) -> str:
    elements = f" of {count(wait.sizes[0], 'element')}" if wait.sizes else ""
    return f"{wait.operation or 'collective'} #{wait.sequence}{elements}"
