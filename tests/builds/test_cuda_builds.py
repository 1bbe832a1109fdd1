"""The real torch, CUDA runtime and NCCL, over a libcuda that fails as told and logs who tried to start it."""

import contextlib

import pytest

from tests.support import runs, standins
from tests.support.standins import server

FORK_CHECK = """
import torch

def probe(ctx):
    assert not torch.cuda._is_in_bad_fork()
    torch.cuda.is_available()  # so that the log is known to work
"""


@pytest.fixture
def check(python, tmp_path, out):
    """Returns the exit code, the report, and how many processes started CUDA. None of those may fork workers."""

    def run(*arguments, gpus=None, init="", **more):
        log = tmp_path / "cuinit.log"
        log.touch()
        env = standins.variables(tmp_path, gpus or server(2), init=init, driver="470.82.01")
        env |= {"STANDIN_CUDA_LOG": log, "SLURM_GPUS_ON_NODE": 2, "NCCL_SOCKET_IFNAME": "=lo", **more}
        command = [python, "-m", "preflight", "--out", out, "--diagnose", 0, *arguments]
        with contextlib.closing(runs.Process(command, env | {"GLOO_SOCKET_IFNAME": "lo"})) as supervisor:
            result = supervisor.wait()
        print(result.output)
        callers = {tuple(map(int, line.split())) for line in log.read_text().splitlines()}
        assert not [caller for caller in callers if supervisor.pid in caller], "the supervisor or its fork server did"
        return result.code, runs.read_report(out), len(callers)

    return run


def test_gloo_passes_and_only_workers_start_cuda(check, tmp_path):
    (tmp_path / "fork.py").write_text(FORK_CHECK)
    code, report, callers = check("--backend", "gloo", "--probe", tmp_path / "fork.py")
    assert (code, report["warnings"]) == (0, [])
    assert {name for name, status in runs.statuses(report).items() if status != "pass"} <= {"fsdp2"}
    assert callers >= 2


def test_sizing_a_torchrun_command_by_gpus_does_not_spoil_the_workers(check, python):
    code, report, callers = check("--", python.with_name("torchrun"), "--standalone", "--nproc-per-node", "gpu")
    assert (code, report["failure"]["layer"], report["failure"]["cause"]) == (1, "device", "no_gpu")
    assert callers >= 2


def test_nccl_tells_its_address_without_a_gpu(check):
    code, report, _ = check("--backend", "nccl", "--only", "network")
    environment = report["nodes"][0]["environment"]
    assert (code, environment["address"], environment["interface"]) == (0, "127.0.0.1", "lo")
    assert environment["nccl"].startswith("2.")


def test_nccl_refuses_a_wrong_interface_without_a_gpu(check):
    _, report, _ = check("--backend", "nccl", "--only", "network", NCCL_SOCKET_IFNAME="=nowhere0")
    assert (report["failure"]["layer"], report["failure"]["cause"]) == ("network", "wrong_interface")


@pytest.mark.parametrize(
    ("machine", "cause", "words"),
    [
        ({"LD_LIBRARY_PATH": None}, "no_gpu", "no NVIDIA driver was found"),
        ({"init": standins.DRIVER_NOT_LOADED}, "no_gpu", "kernel module is not loaded"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "no_gpu", "hides every GPU, though Slurm granted"),
        ({"STANDIN_CUDA_VERSION": 11040}, "driver_too_old", "470.82.01 is too old"),
        ({"STANDIN_CUDA_ERROR": 803, "init": standins.VERSION_MISMATCH}, "driver_mismatch", "Error 803"),
        ({"STANDIN_CUDA_ERROR": 802, "gpus": [server(1)[0] | {"FabricInfo": "2 0"}]}, "fabric_manager", "in progress"),
        ({"STANDIN_CUDA_ERROR": 999, "gpus": [server(1)[0] | {"Handle": standins.UNKNOWN}]}, "gpu_hardware", "the bus"),
        ({"STANDIN_CUDA_ERROR": 46}, "gpu_busy", "busy or unavailable"),
    ],
    ids=["no driver", "not loaded", "hidden", "too old", "mismatch", "fabric manager", "lost", "busy"],
)
def test_why_cuda_does_not_start(check, machine, cause, words):
    code, report, _ = check("--only", "device", **machine)
    (failure,) = report["findings"]
    assert (code, failure["layer"], failure["cause"], report["warnings"]) == (1, "device", cause, [])
    assert words in failure["summary"]
