"""The whole command on a machine whose GPUs are stand-ins."""

import sys

import pytest
import torch

from preflight.host.nccl_log import NcclLog, capture_settings
from tests.support import pretend_cuda, runs, standins
from tests.support.standins import server


@pytest.fixture
def check(tmp_path, out):
    def run(gpus, *arguments, pretend=True, **more):
        env = standins.variables(tmp_path, gpus) | (pretend_cuda.variables(tmp_path) if pretend else {})
        env |= {"SLURM_GPUS_ON_NODE": len(gpus), "NCCL_SOCKET_IFNAME": "=lo", "GLOO_SOCKET_IFNAME": "lo", **more}
        result = runs.run([*runs.PREFLIGHT, "--out", out, *arguments], env)
        print(result.output)
        return result, runs.read_report(out)

    return run


@pytest.mark.skipif(torch.version.cuda is not None, reason="needs a CPU-only torch")
def test_a_cpu_only_torch_on_a_gpu_node_does_not_pass_on_gloo(check):
    result, report = check(server(), "--diagnose", 0, pretend=False)
    failure = report["failure"]
    assert (result.code, report["backend"], failure["layer"], failure["cause"]) == (1, "nccl", "device", "no_gpu")
    assert "is a CPU-only build, but the node has 8 GPUs" in failure["summary"]
    assert [gpu["uuid"] for gpu in report["nodes"][0]["environment"]["gpus"]] == [gpu["UUID"] for gpu in server()]


def test_a_desktop_gets_a_rank_per_gpu_and_passes_without_a_warning(check):
    result, report = check(standins.desktop())
    assert (result.code, report["world_size"], report["warnings"], report["transports"]) == (0, 2, [], ["SHM"])
    assert set(runs.statuses(report).values()) == {"pass"}
    assert "GB/s over SHM (through host memory). The hardware reports PCIe up to gen 4 x16." in " ".join(
        report["notes"]
    )


def test_a_crash_in_a_collective_is_followed_by_copies_between_the_gpus(check, tmp_path):
    (tmp_path / "crash.py").write_text("import ctypes\ndef probe(ctx):\n    ctx.rank and ctypes.string_at(0)\n")
    probe = ["--probe", tmp_path / "crash.py", "--only", "crash", "--skip", "device"]
    _, report = check(server(2), *probe, "--diagnose", 10)
    assert (report["failure"]["cause"], report["failure"]["ranks"]) == ("native_crash", [1])
    assert any("all 2 plain copies between GPUs" in line for line in report["failure"]["evidence"])


BREAKS_OVER_SHM = """
import ctypes, os

def probe(ctx):
    if ctx.rank == 1 and os.environ.get("NCCL_SHM_DISABLE") != "1":
        ctypes.string_at(0)
"""


def test_one_of_nccls_switches_is_found_and_proven(check, tmp_path, out):
    (tmp_path / "shm.py").write_text(BREAKS_OVER_SHM)
    _, report = check(standins.desktop(), "--probe", tmp_path / "shm.py", "--only", "shm", "--skip", "device")
    workaround = report["failure"]["workaround"]
    assert (workaround["env"], workaround["verified"]) == ({"NCCL_SHM_DISABLE": "1"}, True)
    assert "export NCCL_SHM_DISABLE=1\n" in (out / "workaround.sh").read_text()
    assert not any("NCCL_P2P_DISABLE" in trial["env"] for trial in report["trials"])  # the log shows no P2P


@pytest.fixture
def on_gpu_hosts(tmp_path, out):
    """Each host gets its GPUs, and a rank for each. `accept` has no torchrun behind it, and takes one GPU a host."""

    def run(lab, gpus, *arguments):
        env = standins.variables(tmp_path, []) | pretend_cuda.variables(tmp_path) | {"GLOO_SOCKET_IFNAME": "eth0"}

        def command(node):
            index = lab.nodes.index(node)
            own = standins.install(tmp_path / node, gpus[index]) | {"SLURM_GPUS_ON_NODE": len(gpus[index])}
            job = ["--", *runs.static_torchrun(lab, node, len(gpus[index]))]
            if "accept" in arguments:
                own |= {"RANK": index, "WORLD_SIZE": len(gpus), "MASTER_ADDR": "node1", "MASTER_PORT": 29500}
                job = []
            settings = [f"{name}={value}" for name, value in own.items()]
            return ["env", *settings, *runs.PREFLIGHT, *arguments, "--out", out, *job]

        print(runs.run_on_hosts(lab, command, env)["node1"].output)
        return runs.read_report(out)

    return run


def test_two_healthy_hosts_pass_without_a_warning(on_gpu_hosts, make_lab):
    report = on_gpu_hosts(make_lab(2), [server(2, node) for node in (1, 2)])
    assert (report["backend"], report["world_size"], report["exit_code"], report["warnings"]) == ("nccl", 4, 0, [])
    assert set(runs.statuses(report).values()) == {"pass"}


def test_nccls_wrong_interface_is_cured_with_its_own_setting(on_gpu_hosts, make_lab):
    lab = make_lab(2)
    lab.docker_bridge("ib0")  # NCCL prefers that name
    failure = on_gpu_hosts(lab, [server(1, node) for node in (1, 2)], "--only", "network")["failure"]
    assert (failure["layer"], failure["cause"]) == ("network", "wrong_interface")
    assert (failure["workaround"]["env"], failure["workaround"]["verified"]) == ({"NCCL_SOCKET_IFNAME": "=eth0"}, True)
    assert failure["advice"] == ["Set NCCL_SOCKET_IFNAME='=eth0' on every node."]


def test_a_node_with_a_bad_gpu_is_excluded_and_no_setting_passes_for_a_cure(on_gpu_hosts, make_lab):
    gpus = [server(1, node) for node in (1, 2)]
    gpus[1][0]["EccUncorrected"] = 2
    failure = on_gpu_hosts(make_lab(2), gpus, "--only", "device")["failure"]
    assert (failure["cause"], failure["exclude"], failure["reproducible"]) == ("gpu_hardware", ["node2"], True)
    assert [gpu["serial"] for gpu in failure["gpus"]] == [gpus[1][0]["Serial"]]
    assert failure["workaround"] is None  # unsetting LD_LIBRARY_PATH would hide NVML, and the fault with it


def test_accept_goes_on_past_a_bad_gpu(on_gpu_hosts, make_lab):
    gpus = [server(1, node) for node in (1, 2, 3)]
    gpus[1][0]["EccUncorrected"] = 2
    report = on_gpu_hosts(make_lab(3), gpus, "accept", "--soak", 4)
    assert report["acceptance"]["good_nodes"] == ["node1", "node3"]
    assert [finding["cause"] for finding in report["findings"]] == ["gpu_hardware"]
    assert [any("temperature_c" in name for name in node["after"]) for node in report["acceptance"]["soak"]] == [
        True
    ] * 2


WRITES_TO_THE_LOG = """
import os, time

def probe(ctx):
    for number in range({lines}):
        with open(os.environ["NCCL_DEBUG_FILE"], "a") as log:
            print(f"host:1:1 [0] NCCL INFO {text}", file=log)
        time.sleep(0.2)
"""


def test_a_growing_nccl_log_is_progress_but_retries_are_not(check, tmp_path):
    texts = {"slow": (35, "Channel {number}/0 : 0[0] -> 1[1] via P2P/CUMEM"), "stuck": (600, "retrying ({number}/34)")}
    probes = []
    for name, (lines, text) in texts.items():
        (tmp_path / f"{name}.py").write_text(WRITES_TO_THE_LOG.format(lines=lines, text=text))
        probes += ["--probe", tmp_path / f"{name}.py"]
    _, report = check(server(1), *probes, "--only", "slow,stuck", "--skip", "device", "--timeout", 5, "--diagnose", 0)
    assert (runs.statuses(report)["slow"], runs.statuses(report)["stuck"]) == ("pass", "fail")


def test_the_real_nccl_writes_its_log_where_we_ask_and_we_can_read_it(tmp_path):
    script = """
import ctypes, sys
class Id(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_byte * 128)]
nccl, unique = ctypes.CDLL(sys.argv[1]), Id()
nccl.ncclGetUniqueId(ctypes.byref(unique))
nccl.ncclCommInitRank(ctypes.byref(ctypes.c_void_p()), 1, unique, 0)
"""
    log = NcclLog(tmp_path / "100%p.log")
    env = capture_settings(log.path, {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "TUNING"})
    result = runs.run([sys.executable, "-c", script, pretend_cuda.real_nccl()], env | {"NCCL_SOCKET_IFNAME": "=lo"})
    assert log.advance()
    assert "NCCL INFO" not in result.output
    assert log.summary()["step"] == "setup"
    assert "Cuda failure" in log.summary()["warning"]  # no GPU is visible
