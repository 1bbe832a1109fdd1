"""A layer that stalled with nobody dead: who keeps the others waiting."""

import re
from collections import Counter, defaultdict
from dataclasses import replace

from preflight.diagnose.culprits import charge, who
from preflight.diagnose.evidence import LayerEvidence, RankEvidence
from preflight.diagnose.signatures import classify
from preflight.report.model import Finding
from preflight.words import shorten

# Where a rank sits, innermost, while it waits for its peers.
_WAITING_FRAME = re.compile(
    r"/torch/(distributed/|autograd/|cuda/|_ops\.py|nn/parallel/)|/preflight/host/|/04_network\.py"
)


def judge(evidence: LayerEvidence, followers: list[RankEvidence]) -> list[Finding]:
    """`followers` failed, but only of losing or awaiting a peer."""
    if evidence.stalled_seconds is None:
        return [_lost_contact(evidence, followers)] if followers else []
    running = [rank for rank in evidence.ranks if rank.state == "running"]
    if not running:
        return [_lost_contact(evidence, followers)]
    stalled = f"for {evidence.stalled_seconds:.0f} s"
    if stuck := _stuck(evidence, running):
        finding = charge(evidence, "rank_stuck", f"{who(stuck)} made no progress {stalled}", stuck)
    elif odd := _out_of_step(evidence, running):
        culprits, summary = odd
        finding = charge(evidence, "collective_mismatch", summary, culprits)
    else:
        summary = f"{who(running)} waited {stalled}, and no rank stands out as the one who holds up the rest"
        finding = Finding(evidence.layer, "collective_timeout", summary)
    shown = next((rank for rank in evidence.ranks if rank.rank in finding.ranks[:1]), running[0])
    return [
        replace(finding, step=shown.step, stack=list(shown.stack), evidence=[*_positions(evidence), *nccl_lines(shown)])
    ]


def nccl_lines(rank: RankEvidence) -> list[str]:
    wording = {"step": "NCCL's set-up had reached", "warning": "NCCL warned", "retrying": "NCCL keeps trying"}
    return [f"{words}: {rank.nccl[key]}" for key, words in wording.items() if rank.nccl.get(key)]


def _entered(rank: RankEvidence) -> int:
    return int(rank.collectives.get("entered", 0))


def _stuck(evidence: LayerEvidence, running: list[RankEvidence]) -> list[RankEvidence]:
    """Being behind proves nothing alone: a rank may be waiting in a collective that its peers have left."""
    furthest = max(map(_entered, evidence.ranks))

    def waits(rank: RankEvidence) -> bool:
        if rank.collectives.get("pending") or rank.collectives.get("in_wait"):
            return True
        if "pending" in rank.collectives and _entered(rank) < furthest:
            return False
        return not rank.stack or bool(_WAITING_FRAME.search(rank.stack[0]))

    if evidence.alone:
        return running
    busy = [rank for rank in running if not waits(rank)]
    recorded = all("pending" in rank.collectives for rank in busy)
    # Without the flight recorder, a rank that waits for its GPU looks just as busy as one that sleeps.
    if len(busy) == len(evidence.ranks) > 1 or (evidence.backend == "nccl" and not recorded and furthest):
        latest = max((_entered(rank), rank.steps) for rank in evidence.ranks)
        hindmost = min(((_entered(rank), rank.steps) for rank in busy), default=latest)
        return [rank for rank in busy if (_entered(rank), rank.steps) == hindmost < latest]
    return busy


def _out_of_step(evidence: LayerEvidence, running: list[RankEvidence]) -> tuple[list[RankEvidence], str] | None:
    waiting = [(rank, call) for rank in running if (call := rank.collectives.get("pending")) and call["default_group"]]
    if not waiting:
        return None
    first = min(call["number"] or 0 for _, call in waiting)
    calls = {rank.rank: _call(rank) for rank, call in waiting if call["number"] == first}
    left_early = [r for r in evidence.ranks if r.state == "done" and "entered" in r.collectives and _entered(r) < first]
    if left_early:
        finished = f"{who(left_early)} finished without entering collective {first}, in which the others wait"
        return left_early if 2 * len(left_early) <= len(evidence.ranks) else [], finished
    # Only these must have one size on every rank.
    kinds = {
        rank: call if call.startswith(("all_reduce ", "broadcast ")) else call.split()[0]
        for rank, call in calls.items()
    }
    votes = Counter(kinds.values()).most_common()
    if len(votes) < 2:
        return None
    odd = [rank for rank, _ in waiting if kinds.get(rank.rank, votes[0][0]) != votes[0][0]]
    summary = f"the ranks disagree on collective {first}: {votes[0][0]} against {votes[1][0]} for {who(odd)}"
    return odd if votes[0][1] > votes[1][1] else [], summary


def _call(rank: RankEvidence) -> str:
    call = rank.collectives["pending"]
    return f"{call['name']} of {call['sizes'][0]}" if call["sizes"] else str(call["name"])


def _positions(evidence: LayerEvidence) -> list[str]:
    """Who is where, with like ranks on one line."""
    places = defaultdict(list)
    for rank in evidence.ranks:
        place = (
            "finished the layer" if rank.state == "done" else f"in step '{rank.step}'" if rank.step else "in the probe"
        )
        if rank.collectives.get("pending"):
            place += f", waiting in {_call(rank)} (collective {rank.collectives['pending']['number']})"
        elif "entered" in rank.collectives:
            place += f", after entering {_entered(rank)} collectives"
        places[place].append(rank)
    return [f"{who(ranks)}: {place}" for place, ranks in sorted(places.items(), key=lambda item: len(item[1]))[:8]]


def _lost_contact(evidence: LayerEvidence, followers: list[RankEvidence]) -> Finding:
    first = followers[0]
    text = first.error or "\n".join(first.output)
    signature = classify(text)
    return Finding(
        evidence.layer,
        "collective_timeout" if signature and signature.cause == "collective_timeout" else "unknown",
        f"{who(followers)} lost contact with a peer, though no rank failed by itself",
        step=first.step,
        stack=list(first.stack),
        evidence=[shorten(text.partition("\n")[0], 400), *nccl_lines(first), *_positions(evidence)],
    )
