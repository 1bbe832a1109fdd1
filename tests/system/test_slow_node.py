"""An ordinary run on real hosts, one of them behind a slow link."""

import pytest

from tests.support import ranked, runs

QUICK = ("--only", "all_reduce")


@pytest.mark.parametrize(
    ("options", "slow", "fails"),
    [([], "node3", False), (["--strict"], "node1", True), (["--min-busbw", 0.02], "node4", True)],
    ids=["warns", "strict", "floor"],
)
def test_a_slow_node_among_four_is_named_and_its_partners_are_not(make_lab, out, options, slow, fails):
    lab = make_lab(4)
    lab.limit_rate(slow, "100mbit")
    report, output = ranked.run(lab, out, *QUICK, *options)
    (finding,) = report["findings"] + report["warnings"]
    assert (finding["cause"], finding["nodes"], finding["ranks"]) == ("slow_link", [slow], [lab.nodes.index(slow)])
    expected = (3, [slow], "fail") if fails else (0, [], "warn")
    assert (report["exit_code"], finding["exclude"], runs.statuses(report)["all_reduce"]) == expected
    assert (f"exclude={slow} " in output) == fails


def test_healthy_nodes_raise_no_alarm_under_strict(make_lab, out):
    report, output = ranked.run(make_lab(3), out, *QUICK, "--strict", "--min-busbw", 0.001)
    assert (report["exit_code"], report["warnings"]) == (0, []), output
    assert len({tuple(row["nodes"]) for row in report["bandwidth"] if row["scope"] == "pair"}) == 3


def test_a_floor_that_no_node_explains_is_measured_again_and_excludes_nobody(out):
    assert runs.run([*runs.PREFLIGHT, *QUICK, "--min-busbw", 5000, "--out", out]).code == 1
    report = runs.read_report(out)
    assert (report["failure"]["cause"], report["failure"]["exclude"], len(report["trials"])) == ("slow_link", [], 2)
