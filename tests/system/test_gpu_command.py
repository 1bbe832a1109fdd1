"""The whole command on a machine whose GPUs are stand-ins."""

import pytest
import torch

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
