from preflight.accept.soak import Soak
from preflight.diagnose.evidence import LayerEvidence, RankEvidence

ECC, SYMBOLS, HEAT = "gpu 0 uncorrected_ecc_errors", "rdma mlx5_0:1 symbol_error", "gpu 0 temperature_c"


def soak(changes=lambda node, turn: {}):
    seen = Soak("nccl")
    for turn in range(4):
        healthy = {
            "seconds": 30,
            "rounds": 10,
            "matmul_seconds": 1 + turn / 20,
            "collectives_seconds": 0.1,
            "wrong": {},
            "example": {"matmul": "bad", "collective": "bad"},
            "before": {ECC: 0, SYMBOLS: 7, HEAT: 40 + 10 * turn},
            "after": {ECC: 0, SYMBOLS: 7, HEAT: 50 + 10 * turn},
        }
        records = {node: {"soak": healthy | changes(node, turn)} for node in "abcd"}
        ranks = [RankEvidence(rank, node, "done", records=records[node]) for rank, node in enumerate("abcd")]
        seen.add(LayerEvidence("soak", "nccl", ranks))
    return seen


def verdict(changes):
    judgement = soak(changes).judge()
    return [(f.cause, f.exclude) for f in judgement.failures], [(w.cause, w.nodes) for w in judgement.warnings]


def test_warming_up_and_old_errors_are_no_fault():
    first = soak().results()[0]
    assert (first.seconds, first.rounds, first.slowdown, first.before[HEAT], first.after[HEAT]) == (
        120,
        40,
        1.1,
        40,
        80,
    )
    assert verdict(lambda *_: {}) == ([], [])


def test_a_node_that_slows_down_must_do_so_twice():
    def slow_from(start):
        return lambda node, turn: {"matmul_seconds": 2} if node == "b" and turn >= start else {}

    assert verdict(slow_from(2)) == ([("slow_device", ["b"])], [])
    assert verdict(slow_from(3)) == ([], [])


def test_when_all_slow_down_nobody_is_excluded():
    assert verdict(lambda _, turn: {"matmul_seconds": 1 + turn}) == ([], [("slow_device", [])])


def test_wrong_results_convict_only_where_they_tell():
    assert verdict(lambda node, _: {"wrong": {"matmul": 1}} if node != "a" else {})[0] == [("wrong_result", [*"bcd"])]
    assert verdict(lambda node, _: {"wrong": {"collective": 1}} if node == "c" else {})[0] == [("wrong_result", ["c"])]
    assert verdict(lambda *_: {"wrong": {"collective": 1}})[0] == [("wrong_result", [])]


def test_counters_that_rise():
    after = {"a": {"after": {ECC: 1}}, "d": {"after": {SYMBOLS: 9}}}
    assert verdict(lambda node, _: after.get(node, {})) == ([("gpu_hardware", ["a"])], [("ib_fault", ["d"])])
