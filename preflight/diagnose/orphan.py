"""The verdict of a node that has lost the lead."""

from typing import NamedTuple

from preflight.diagnose.rendezvous import Contact
from preflight.report.model import Finding
from preflight.words import name_ranks


class Party(NamedTuple):
    node: str
    ranks: list[int]


def lost_lead(layer: str, own: Party, lead: Party, door: Contact, isolated: str | None) -> Finding:
    """`door` is what came of a knock on the lead's. `isolated` is any sign that this node is the one cut off."""
    leader = f"the lead, {name_ranks(lead.ranks)} on {lead.node},"
    finding = Finding(layer, "peer_died", f"{leader} vanished", lead.ranks, [lead.node], affected=own.ranks)
    finding.evidence = [f"seen from {own.node}, which gives this verdict by itself"]
    if door == "open":
        finding.cause, finding.summary = "rank_stuck", f"{leader} is frozen, or its store is"
    elif own.node != lead.node:
        finding.exclude = [lead.node]
    if door == "silent" and own.node != lead.node:
        finding.cause, finding.links = "link_down", [[lead.node, own.node]]
        finding.summary = f"{own.node} can no longer reach {lead.node}: a link is down, or that node is"
        if isolated:
            finding.ranks, finding.nodes, finding.exclude, finding.affected = own.ranks, [own.node], [own.node], []
            finding.summary = f"{own.node} is cut off from {lead.node}: {isolated}"
    return finding
