"""The verdict of a node that has lost the lead."""

from preflight.diagnose.rendezvous import Contact
from preflight.report.model import Finding
from preflight.words import name_ranks


def lost_lead(
    layer: str, node: str, ranks: list[int], lead_node: str, lead_ranks: list[int], lead: Contact, third: Contact | None
) -> Finding:
    """`lead` is what came of a knock on the lead's door, and `third` on that of a third node, if there is one."""
    leader = f"the lead, {name_ranks(lead_ranks)} on {lead_node},"
    finding = Finding(layer, "peer_died", f"{leader} vanished", lead_ranks, [lead_node], affected=ranks)
    finding.evidence = [f"seen from {node}, which gives this verdict by itself"]
    if lead == "open":
        finding.cause, finding.summary = "rank_stuck", f"{leader} is frozen, or its store is"
    elif lead == "refused" or node == lead_node:
        finding.exclude = [lead_node] if node != lead_node else []
    else:
        finding.cause, finding.links = "link_down", [[lead_node, node]]
        finding.summary = f"{node} can no longer reach {lead_node}: a link is down, or that node is"
        finding.exclude = [lead_node]
        if third in (None, "silent"):  # the lead, seeing the same, leaves out this node too
            finding.ranks, finding.nodes, finding.exclude, finding.affected = ranks, [node], [node], []
        if third:
            finding.evidence.append(f"a third node is {'out of' if third == 'silent' else 'within'} reach")
    return finding
