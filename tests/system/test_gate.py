"""`preflight -- COMMAND`: the rendezvous faults that keep torchrun from starting anything, and the hand-over."""

import json
import socket
import sys

import pytest

from tests.support.runs import (
    PREFLIGHT,
    TORCHRUN,
    c10d_torchrun,
    free_port,
    plant,
    read_report,
    run,
    run_on_hosts,
    static_torchrun,
    wait_for,
)

TRAIN = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
print(f"trained on {int(total)} ranks with {sys.argv[1:]}", flush=True)
dist.barrier()
dist.destroy_process_group()
os._exit(0)  # gloo can abort while Python shuts down
"""

LOOK_AROUND = """
import json, os, psutil, socket, sys
files = [int(fd) for fd in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{fd}")]
children = [child.pid for child in psutil.Process().children()]
environment = psutil.Process().environ()  # as given, before Python set a locale
del environment["TEST_PROCESS_TAG"]
socket.socket().bind(("", int(environment["MASTER_PORT"])))
print(json.dumps({"pid": os.getpid(), "files": files, "children": children, "environment": environment}))
sys.exit(7)
"""


@pytest.fixture
def train(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    return tmp_path / "train.py"


def gate(out, command, join=60, only="rendezvous"):
    return [*PREFLIGHT, "--only", only, "--join-timeout", join, "--diagnose", 0, "--out", out, "--", *command]


def only_rank():
    return {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}


def named(out, node=None):
    failure = read_report(out, node)["failure"]
    assert failure["layer"] == "rendezvous"
    return failure["cause"], failure["nodes"]


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_a_healthy_job_is_handed_over(make_lab, out, train, rendezvous):
    lab = make_lab(2)

    def command(node):
        torchrun = static_torchrun(lab, node) if rendezvous == "static" else c10d_torchrun(lab)
        return gate(out, [*torchrun, train, "--timeout", "a b"], only="broadcast")

    results = run_on_hosts(lab, command)

    for result in results.values():
        assert result.code == 0, result.output
        assert "trained on 2 ranks with ['--timeout', 'a b']" in result.stdout


def test_no_node_starts_the_job_after_a_failure(make_lab, tmp_path, out, train):
    lab = make_lab(2)
    env = plant(tmp_path, {"at": "broadcast", "do": "segfault", "when": "rank == 3"})

    results = run_on_hosts(lab, lambda node: gate(out, [*c10d_torchrun(lab, 2), train], only="broadcast"), env)

    assert [(result.code, "trained" in result.output) for result in results.values()] == [(1, False)] * 2
    assert (read_report(out)["failure"]["ranks"], read_report(out)["failure"]["nodes"]) == ([3], ["node2"])


def test_the_job_is_the_same_process_with_its_environment_its_port_and_nothing_of_ours(start, out):
    place = {**only_rank(), "LANG": "C", "LC_CTYPE": None}
    job = [sys.executable, "-c", LOOK_AROUND]
    process = start(gate(out, job), place)

    result, alone = process.wait(), run(job, place)

    assert result.code == alone.code == 7, result.output
    seen, expected = (json.loads(each.stdout.splitlines()[-1]) for each in (result, alone))
    assert seen == {"pid": process.pid, "files": [0, 1, 2], "children": [], "environment": expected["environment"]}
    assert process.survivors() == []


def test_the_job_blocks_and_ignores_the_signals_that_it_would_alone(out):
    # No shell or Python in between: each changes these for itself.
    job = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]

    result, alone = run(gate(out, job), only_rank()), run(job)

    assert result.code == alone.code == 0
    assert result.stdout.splitlines()[-2:] == alone.stdout.splitlines()


def test_the_shape_comes_from_pet_variables_and_without_a_script_it_only_checks(out):
    command = [sys.executable, "-u", "-m", "torch.distributed.launch", "--standalone"]

    result = run(gate(out, command), {"PET_NPROC_PER_NODE": "3"})

    assert (result.code, read_report(out)["world_size"]) == (0, 3)
    assert "usage" not in result.output


@pytest.mark.parametrize(
    ("flags", "told"), [(["--nnodes", "3:2"], "--nnodes is '3:2'"), (["--no-such-flag", "x.py"], "--no-such-flag")]
)
def test_a_command_that_torchrun_would_refuse_is_one_line(out, flags, told):
    result = run(gate(out, [*TORCHRUN, *flags]))

    assert (result.code, len(result.output.splitlines())) == (2, 1)
    assert told in result.stderr


def test_a_taken_port_is_named_with_its_holder(out):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        result = run(gate(out, [*TORCHRUN, "--master-port", port, "x.py"]))

    assert (result.code, named(out)[0]) == (1, "port_in_use")
    assert f"port {port}" in result.stdout
    assert "(pid " in result.stdout


def test_a_node_that_never_starts_is_named_under_slurm_also_while_waiting(make_lab, out):
    lab = make_lab(3, slurm=True)
    unless_node2 = ["sh", "-c", '[ "$SLURMD_NODENAME" = node2 ] || exec "$@"', "sh"]
    command = ["srun", "-N3", *unless_node2, *gate(out, c10d_torchrun(lab), join=12)]

    result = run(lab.command("node1", list(map(str, command))))

    assert (result.code, named(out)) == (3, ("missing_ranks", ["node2"]))
    assert read_report(out)["failure"]["exclude"] == ["node2"]
    assert "waiting for node2" in result.stderr


def test_a_late_master_and_a_late_name_are_waited_for(make_lab, start, out):
    lab = make_lab(2)
    lab.forget_name("node2", "node1")

    def begin(node):
        return start(lab.command(node, list(map(str, gate(out, static_torchrun(lab, node))))))

    early = begin("node2")
    wait_for(lambda: "waiting for node1:29500 (unresolvable)" in early.output)
    lab.heal()
    late = begin("node1")

    assert (late.wait().code, early.wait().code) == (0, 0)


@pytest.mark.parametrize(
    ("damage", "cause", "told"),
    [
        (lambda lab: lab.forget_name("node2", "node1"), "master_unresolvable", "could not resolve node1"),
        (lambda lab: lab.block_port("node1", "reject", 29500), "master_unreachable", "refused"),
        (lambda lab: lab.block_port("node1", "drop", 29500), "master_unreachable", "no answer"),
    ],
    ids=["no name", "refused", "filtered"],
)
def test_a_master_out_of_reach_is_named_on_the_node_that_sees_it(make_lab, out, damage, cause, told):
    lab = make_lab(2)
    damage(lab)

    results = run_on_hosts(lab, lambda node: gate(out, static_torchrun(lab, node), join=3))

    assert named(out, "node2")[0] == cause
    assert told in results["node2"].stdout
    assert (named(out)[0], read_report(out)["failure"]["ranks"]) == ("missing_ranks", [1])
    assert [result.code for result in results.values()] == [1, 1]


def test_nodes_that_disagree_on_the_size_are_quoted(make_lab, out):
    lab = make_lab(2)

    results = run_on_hosts(lab, lambda node: gate(out, static_torchrun(lab, node, nodes=2 if node == "node1" else 3)))

    assert named(out)[0] == "world_size_mismatch"
    assert all("node1 says 2" in result.stdout and "node2 says 3" in result.stdout for result in results.values())


def test_two_nodes_with_the_same_node_rank_are_named(make_lab, out):
    lab = make_lab(2)

    results = run_on_hosts(lab, lambda _: gate(out, static_torchrun(lab, "node1")))

    assert (named(out)[0], sorted(named(out)[1])) == ("duplicate_rank", ["node1", "node2"])
    assert [result.code for result in results.values()] == [1, 1]


def test_an_endpoint_that_no_node_recognises_is_named(make_lab, out):
    lab = make_lab(2)
    lab.add_network("eth1", 1)
    endpoint = f"{lab.address('node1', 1)}:29500"

    results = run_on_hosts(lab, lambda _: gate(out, c10d_torchrun(lab, endpoint=endpoint)))
    assert named(out) == ("master_unreachable", ["node1"])
    assert "is_host=1" in results["node2"].stdout

    def advised(node):
        return gate(out, [*c10d_torchrun(lab, endpoint=endpoint), *["--rdzv-conf", "is_host=1"] * (node == "node1")])

    assert [result.code for result in run_on_hosts(lab, advised).values()] == [0, 0]


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda lab: lab.firewall("node1", "reject", [29500]), ("blocked_ports", ["node1"])),
        (lambda lab: lab.forget_name("node2", "node1"), ("master_unresolvable", ["node2"])),
    ],
    ids=["firewall", "no name"],
)
def test_c10ds_second_store_is_tried(make_lab, out, damage, expected):
    lab = make_lab(2)
    damage(lab)

    run_on_hosts(lab, lambda _: gate(out, c10d_torchrun(lab, endpoint=f"{lab.address('node1')}:29500")))

    assert named(out) == expected


def test_an_elastic_job_may_start_short_and_its_endpoint_need_not_be_rank_0(make_lab, out):
    lab = make_lab(2, slurm=True)
    command = ["srun", "-N2", *gate(out, c10d_torchrun(lab, nodes="2:4", endpoint="node2"), only="broadcast")]

    result = run(lab.command("node1", list(map(str, command))))

    assert result.code == 0, result.output
    assert json.dumps([node["ranks"] for node in read_report(out)["nodes"]]) == "[[0], [1]]"
    assert (read_report(out)["nodes"][0]["name"], read_report(out)["run"]["reporter"]) == ("node1", "node2")


def test_any_other_command_is_checked_in_the_launchers_shape(make_lab, out):
    lab = make_lab(2, slurm=True)
    command = ["srun", "-N2", "-n3", *gate(out, ["sh", "-c", "echo started $SLURM_PROCID ${RANK-unset}"])]

    result = run(lab.command("node1", list(map(str, command))))

    assert read_report(out)["world_size"] == 3
    started = sorted(line for line in result.stdout.splitlines() if line.startswith("started"))
    assert started == [f"started {rank} unset" for rank in range(3)]


def test_a_secret_that_happens_to_be_a_host_name_breaks_nothing(out):
    command = [*TORCHRUN, "--master-addr", "localhost", "--master-port", free_port()]

    result = run(gate(out, command, only="network"), {"AUTH_HOST": "localhost", "KEY_ADDRESS": "127.0.0.1"})

    assert result.code == 0, result.output


def test_a_node_whose_torch_is_broken_keeps_its_report_beside_the_leads(make_lab, tmp_path, out):
    lab = make_lab(2)
    env = plant(tmp_path, {"at": "import", "do": "raise", "when": "node == 'node2'"})
    check = [*PREFLIGHT, "--join-timeout", 5, "--out", out, "--"]

    run_on_hosts(lab, lambda node: [*check, *static_torchrun(lab, node)], env)

    assert read_report(out, "node2")["failure"]["cause"] == "import_failed"
    assert read_report(out)["status"] == "fail"
