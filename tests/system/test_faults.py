"""Faults planted in a real run on one machine: the layer, the cause, the culprit and the exit code."""

import time

import pytest

from tests.support.runs import PREFLIGHT, ROOT, fired_at, plant, read_report, run, statuses

TIMEOUT = 6
LAYER_OF = {"init_process_group": "process_group", "fully_shard": "fsdp2"}


def run_with(tmp_path, out, fault, *options):
    layer = LAYER_OF.get(fault["at"], fault["at"])
    arguments = ["--ranks", 3, "--only", layer, "--timeout", TIMEOUT, "--diagnose", 0, "--out", out, *options]
    result = run([*PREFLIGHT, *arguments], plant(tmp_path, fault))
    assert fired_at(tmp_path) < time.time()
    return result, read_report(out), layer


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize(
    ("at", "do", "cause", "told"),
    [
        ("init_process_group", "segfault", "native_crash", "SIGSEGV"),
        ("broadcast", "SIGKILL", "external_signal", "SIGKILL"),
        ("broadcast", "SIGSTOP", "rank_stuck", "stopped"),
        ("all_reduce", "stall", "rank_stuck", "in strike"),
        ("fully_shard", "raise", "user_exception", "a planted exception"),
        ("all_reduce", "wrong_element", "wrong_result", "1 of 2 elements wrong"),
        ("ddp", "nan", "wrong_result", "is nan"),
        ("ddp", "other_shape", "model_mismatch", "appears not to match"),
    ],
)
def test_fault_is_named(tmp_path, out, at, do, cause, told, culprit):
    result, report, layer = run_with(tmp_path, out, {"at": at, "do": do, "when": f"rank == {culprit}"})

    failure = report["failure"]
    assert (failure["layer"], failure["cause"], failure["ranks"]) == (layer, cause, [culprit])
    assert failure["affected"] == [rank for rank in range(3) if rank != culprit]
    assert len(report["findings"]) == 1
    assert failure["step"]
    assert failure["exclude"] == []
    assert result.code == report["exit_code"] == 1
    assert statuses(report)[layer] == "fail"
    assert f"FAIL {layer} [{cause}]" in result.stdout
    assert told in result.stdout
    assert "torch 2." in result.stdout  # the culprit's environment


@pytest.mark.parametrize(
    ("at", "do", "when", "cause", "culprits"),
    [
        ("init_process_group", "stall", "rank == 1", "rank_stuck", [1]),
        ("ddp", "extra_parameter", "rank == 0", "model_mismatch", [0]),
        ("broadcast", "segfault", "rank != 1", "native_crash", [0, 2]),
        ("broadcast", "exit", "rank == 1", "peer_died", [1]),
        ("broadcast", "wrong_input", "rank == 0", "wrong_result", [0]),  # the source spoils its own buffer
        ("all_reduce", "wrong_input", "rank == 1", "wrong_result", []),  # every rank holds the same wrong sum
    ],
)
def test_all_culprits_and_only_they_are_named(tmp_path, out, at, do, when, cause, culprits):
    _, report, layer = run_with(tmp_path, out, {"at": at, "do": do, "when": when})

    assert [(each["layer"], each["cause"], each["ranks"]) for each in report["findings"]] == [(layer, cause, culprits)]


def test_the_run_stops_at_the_first_failure_and_keeps_the_logs(tmp_path, out):
    fault = {"at": "broadcast", "do": "segfault", "when": "rank == 1"}

    run([*PREFLIGHT, "--out", out, "--diagnose", 0], plant(tmp_path, fault))

    report = read_report(out)
    assert list(statuses(report).values()) == ["pass"] * 5 + ["fail"] + ["not_run"] * 3
    assert report["failure"]["signal"] == "SIGSEGV"
    assert any("06_broadcast.py" in frame for frame in report["failure"]["stack"])
    assert "Segmentation fault" in next(out.glob("logs-*/rank1.log")).read_text()


PROBES = {
    "stalls_before_a_collective": (
        "if ctx.rank == 1: time.sleep(600)\n    dist.all_reduce(torch.ones(1))",
        ("rank_stuck", [1]),
    ),
    "holds_the_gil": (
        "if ctx.rank == 0: ctypes.PyDLL(None).sleep(600); ctypes.PyDLL(None).sleep(600)\n    dist.barrier()",
        ("rank_stuck", [0]),
    ),
    "waits_in_another_collective": (
        "x = torch.ones(4); dist.broadcast(x, 0) if ctx.rank == 2 else dist.all_reduce(x)",
        ("collective_mismatch", [2]),
    ),
    "leaves_out_a_collective": ("if ctx.rank: dist.all_reduce(torch.ones(1))", ("collective_mismatch", [0])),
    "keeps_a_receiver_waiting": (
        "if ctx.rank == 1: time.sleep(600)\n    if ctx.rank == 0: dist.irecv(torch.ones(1), 1).wait()",
        ("rank_stuck", [1]),
    ),
    "fails_on_two_ranks_in_turn": ("time.sleep(0.6 * ctx.rank); assert ctx.rank == 1", ("user_exception", [0, 2])),
    "deadlocks": ("dist.recv(torch.ones(1), (ctx.rank + 1) % 3)", ("collective_timeout", [])),
}


@pytest.mark.parametrize("name", PROBES)
def test_a_fault_in_a_users_probe_is_explained(tmp_path, out, name):
    body, expected = PROBES[name]
    probe = tmp_path / f"{name}.py"
    probe.write_text(f"import ctypes, time, torch, torch.distributed as dist\ndef probe(ctx):\n    {body}\n")

    run([*PREFLIGHT, "--ranks", 3, "--probe", probe, "--only", name, "--timeout", 4, "--diagnose", 0, "--out", out])

    failure = read_report(out)["failure"]
    assert (failure["layer"], (failure["cause"], failure["ranks"])) == (name, expected)


def test_a_slow_probe_that_makes_progress_is_no_hang(tmp_path, out):
    probe = tmp_path / "slow.py"
    probe.write_text(
        "import time, torch.distributed as dist\n"
        "def probe(ctx):\n"
        "    for n in range(12 if ctx.rank else 0):\n"
        "        with ctx.step(f'part {n}'): time.sleep(0.5)\n"
        "    dist.barrier()\n"
    )

    result = run([*PREFLIGHT, "--probe", probe, "--only", "slow", "--timeout", 4, "--out", out])

    assert result.code == 0, result.output


@pytest.mark.parametrize(("do", "told"), [("raise", "a planted exception"), ("segfault", "Segm"), ("stall", "hung")])
def test_torch_that_does_not_import_is_named(tmp_path, out, do, told):
    result = run([*PREFLIGHT, "--timeout", 3, "--out", out], plant(tmp_path, {"at": "import", "do": do}))

    failure = read_report(out)["failure"]
    assert (result.code, failure["layer"], failure["cause"]) == (1, "environment", "import_failed")
    assert told in failure["summary"]
    assert any("in strike" in frame for frame in failure["stack"])
    assert "Traceback" not in result.output


def test_a_job_that_expects_gpus_never_passes_on_cpus(out):
    result = run([*PREFLIGHT, "--out", out, "--diagnose", 0], {"SLURM_GPUS_ON_NODE": "8"})

    report = read_report(out)
    assert (result.code, report["backend"]) == (1, "nccl")
    assert (report["failure"]["layer"], report["failure"]["cause"]) == ("device", "no_gpu")


def test_the_owner_of_a_shard_is_not_blamed_for_what_another_rank_sent(tmp_path, out):
    probe = tmp_path / "spoiled.py"
    probe.write_text(
        "import runpy, torch.distributed as dist\n"
        "def probe(ctx):\n"
        "    real = dist.reduce_scatter_single\n"
        "    def spoil(output, input, *rest, **more):\n"
        "        input[0] += ctx.rank == 2\n"
        "        return real(output, input, *rest, **more)\n"
        "    dist.reduce_scatter_single = spoil\n"
        f"    runpy.run_path({str(ROOT / 'probes/08_fsdp2.py')!r})['probe'](ctx)\n"
    )

    run([*PREFLIGHT, "--ranks", 3, "--probe", probe, "--only", "spoiled", "--diagnose", 0, "--out", out])

    failure = read_report(out)["failure"]
    assert (failure["cause"], failure["ranks"]) == ("wrong_result", [])
    assert failure["summary"].startswith("rank 0 ")


BUSY_THREAD = """
import threading, time
import torch.distributed as dist

def descend(depth):
    return depth and descend(depth - 1)

def churn():
    while True:
        descend(900)

def probe(ctx):
    threading.Thread(target=churn, daemon=True).start()
    if ctx.rank == 0:
        raise RuntimeError("the only fault")
    dist.barrier()
"""


def test_looking_at_a_waiting_rank_leaves_its_running_threads_alone(tmp_path, out):
    (tmp_path / "busy.py").write_text(BUSY_THREAD)

    run([*PREFLIGHT, "--probe", tmp_path / "busy.py", "--only", "busy", "--diagnose", 0, "--out", out])

    assert [(each["cause"], each["ranks"]) for each in read_report(out)["findings"]] == [("user_exception", [0])]
    dump = next(out.glob("logs-*/rank1.log")).read_text()
    assert "in barrier" in dump
    assert "descend" not in dump
