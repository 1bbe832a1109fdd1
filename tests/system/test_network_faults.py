"""Each network fault, between real hosts, through the whole command."""

import pytest

from tests.support import runs

GLOO = "GLOO_SOCKET_IFNAME"
PORT = 29500


def check(lab, out, *options, interfaces=None):
    """As a launcher that sets RANK does, so that each host's exit code is preflight's own."""

    def argv(node):
        place = {"RANK": lab.nodes.index(node), "WORLD_SIZE": len(lab.nodes), "LOCAL_RANK": 0}
        env = {**place, "MASTER_ADDR": "node1", "MASTER_PORT": PORT, GLOO: (interfaces or {}).get(node, "")}
        return ["env", *(f"{name}={value}" for name, value in env.items()), *runs.PREFLIGHT, "--out", out, *options]

    return runs.run_on_hosts(lab, argv)


def verdict(out):
    report = runs.read_report(out)
    (failure,) = report["findings"]
    assert failure["layer"] == "network"
    assert runs.statuses(report)["process_group"] in ("not_run", "skipped")
    return failure["cause"], failure["nodes"], failure["links"], failure["exclude"], report["exit_code"]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (lambda lab: lab.firewall("node1", "drop", [PORT]), ("blocked_ports", ["node1"], [], ["node1"], 3)),
        (
            lambda lab: lab.mtu_black_hole("node1"),  # the store's node, so the verdict must cross the hole too
            ("mtu_black_hole", ["node1"], [["node1", "node2"], ["node1", "node3"]], ["node1"], 3),
        ),
        (
            lambda lab: lab.partition("node2", "node3"),
            ("link_down", ["node2", "node3"], [["node2", "node3"]], ["node3"], 3),
        ),
    ],
    ids=["blocked_ports", "mtu_black_hole", "link_down"],
)
def test_a_bad_path_is_named_and_every_host_exits_3(make_lab, out, fault, expected):
    lab = make_lab(3)
    fault(lab)
    results = check(lab, out, "--only", "network", "--diagnose", 0)
    assert verdict(out) == expected
    assert [result.code for result in results.values()] == [3, 3, 3]
    assert f"preflight: exclude={expected[3][0]} reason={expected[0]}: " in results["node1"].stdout


def test_a_loopback_name_under_torchrun(make_lab, out):
    lab = make_lab(2)
    lab.loopback_name("node2")
    options = ["-m", "preflight", "--out", out, "--only", "network", "--diagnose", 0]
    results = runs.run_on_hosts(lab, lambda node: [*runs.static_torchrun(lab, node), *options])
    assert verdict(out) == ("loopback_hostname", ["node2"], [], [], 1)
    assert all(result.code == 1 and "loopback_hostname" in result.output for result in results.values())


def test_a_bridge_under_c10d_torchrun_over_ipv6(make_lab, out):
    lab = make_lab(2, ipv6=True)
    lab.docker_bridge()
    options = ["-m", "preflight", "--out", out, "--only", "network", "--diagnose", 0]
    runs.run_on_hosts(lab, lambda _: [*runs.c10d_torchrun(lab), *options], env={GLOO: "docker0"})
    assert verdict(out) == ("wrong_interface", lab.nodes, [], [], 1)
    report = runs.read_report(out)
    assert report["failure"]["workaround"]["env"] == {GLOO: "eth0"}
    assert [node["environment"]["connecting_interfaces"] for node in report["nodes"]] == [["eth0"], ["eth0"]]


def test_what_the_layer_passes_gloo_can_use(make_lab, out):
    lab = make_lab(2, ipv6=True)
    lab.add_network("eth1", 1)
    lab.loopback_name("node2")
    results = check(
        lab, out, "--only", "network,broadcast", "--diagnose", 0, interfaces=dict.fromkeys(lab.nodes, "eth0,eth1")
    )
    assert [result.code for result in results.values()] == [0, 0], results["node1"].output
    report = runs.read_report(out)
    assert report["warnings"] == []
    assert report["nodes"][1]["environment"]["address"] == f"{lab.address('node2')},{lab.address('node2', 1)}"


@pytest.mark.parametrize("odd", ["eth0,eth0", "eth1"], ids=["number", "family"])
def test_unlike_addresses_are_named_and_do_break_gloo(make_lab, out, odd):
    """Every dial passes here, so the verdict is held to what gloo does when it is let try."""
    lab = make_lab(2)
    lab.add_network("eth1", 1)
    for number, node in enumerate(lab.nodes, 1):
        lab.ip(node, "address flush dev eth1", f"address add 2001:2::{number}/64 dev eth1")
    options = ["--only", "network,broadcast", "--ignore", "wrong_interface", "--timeout", 5, "--diagnose", 0]
    check(lab, out, *options, interfaces={"node2": odd})
    report = runs.read_report(out)
    assert "same number and family" in report["ignored"][0]["summary"]
    assert report["failure"]["layer"] == "process_group"
