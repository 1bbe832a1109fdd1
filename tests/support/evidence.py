"""Evidence written by hand, for the judges' tests."""

from preflight.diagnose.evidence import LayerEvidence, RankEvidence


def layer(*ranks, name="broadcast", backend="gloo", per_node=2, **fields):
    """Each rank is a dict of RankEvidence's fields. They fill node1, node2 and so on, `per_node` at a time."""
    made = [
        RankEvidence(**{"rank": number, "node": f"node{number // per_node + 1}", "state": "done", **rank})
        for number, rank in enumerate(ranks)
    ]
    return LayerEvidence(name, backend, made, lead_node="node1", **fields)
