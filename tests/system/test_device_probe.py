"""The device probe and its judge, through the real pynvml over the stand-in libraries. The CPU does the sums."""

import ctypes
import getpass
import json
import os
import runpy
from types import SimpleNamespace

import pynvml
import pytest
import torch

from preflight.diagnose.evidence import LayerEvidence, RankEvidence
from preflight.diagnose.gpu import device, postmortem
from preflight.errors import Fault
from preflight.host import cuda, gpus, nvml, xids
from preflight.paths import PROBES
from preflight.runner.context import Context
from preflight.workloads import matmul
from tests.support import standins
from tests.support.pretend_cuda import pretend_gpus
from tests.support.standins import GIB, desktop, server


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return standins.build(tmp_path_factory.mktemp("standins"))


class Machine:
    def __init__(self, folder, patch):
        self.folder, self.patch = folder, patch
        self.clock, self.seconds = 0.0, {}  # a matmul's time, by rank

    def has(self, *arguments, **options):
        for name, value in standins.install(self.folder, *arguments, **options).items():
            self.patch.setenv(name, value)
        return self

    def run(self, ranks, backend="nccl", file="03_device.py", **parameters):
        probe = runpy.run_path(str(PROBES / file))["probe"]
        probe.__globals__.update(TILE=8, time=SimpleNamespace(perf_counter=lambda: self.clock))
        evidence = LayerEvidence("device", backend, [], {"n1": {"nccl": "2.28.9"}})
        for rank in range(ranks):
            seen = RankEvidence(rank, "n1", "done")
            seat = {"rank": rank, "local_rank": rank, "index_on_node": rank, "world_size": ranks, "timeout": 30}
            seat = SimpleNamespace(**seat, backend=backend, parameters=parameters)
            self.patch.setattr(torch, "mm", lambda *_, rank=rank, **__: self._tick(rank))
            try:
                probe(Context(seat, lambda event, seen=seen: self._take(event, seen)))
            except Fault as fault:
                seen.state, seen.cause, seen.error = "raised", fault.cause, str(fault)
            evidence.environments["n1"] |= seen.records.pop("node", {})
            evidence.ranks.append(seen)
        return evidence

    def _tick(self, rank):
        self.clock += self.seconds.get(rank, 0.001)

    @staticmethod
    def _take(event, seen):
        if event["event"] == "record":
            seen.records[event["name"]] = json.loads(json.dumps(event["value"]))


@pytest.fixture
def machine(libraries, tmp_path, monkeypatch):
    load = ctypes.CDLL
    monkeypatch.setattr(pynvml, "nvmlLib", load(str(libraries / "libnvidia-ml.so.1")))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(ctypes, "CDLL", lambda name: load(str(libraries / name)))
    monkeypatch.setattr(xids, "recent", lambda: None)  # not this machine's own
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    pretend_gpus(cuda, monkeypatch.setattr)
    return Machine(tmp_path, monkeypatch)


def verdict(evidence):
    assert [rank.error for rank in evidence.ranks if rank.state != "done"] == []
    return device.judge(evidence)


def is_silent(evidence):
    judgement = verdict(evidence)
    return not (judgement.failures or judgement.warnings or judgement.notes)


def test_a_healthy_server(machine):
    evidence = machine.has(server()).run(8)
    assert is_silent(evidence)
    assert device.judge(evidence).detail == "8 x NVIDIA H100 80GB HBM3"
    last = evidence.environments["n1"]["gpus"][7]
    assert (last["uuid"], last["pci"], last["serial"]) == (server()[7]["UUID"], "0000:8a:00.0", "16500000007")
    assert (last["memory_bytes"], last["nvlinks"], last["fabric"]) == (80 * GIB, 18, "ready")


def test_a_desktop_passes_and_what_it_does_not_support_is_unknown(machine):
    evidence = machine.has(desktop()).run(2)
    assert is_silent(evidence)
    unknown = {name for name, value in evidence.environments["n1"]["gpus"][0].items() if value is None}
    assert unknown >= {"uncorrected_ecc_errors", "remap_failed", "recovery_action", "nvlinks", "fabric", "serial"}


def spoiled(**answers):
    healthy, other = server(2)
    return [healthy, other | answers]


@pytest.mark.parametrize(
    ("answers", "words"),
    [
        ({"EccUncorrected": 3}, "3 uncorrected ECC errors"),
        ({"RemappedRows": "0 9 0 1"}, "failed to remap"),
        ({"Field230": 1}, "needs a reset"),
        ({"Field230": 2}, "needs its node rebooted"),
        ({"Temperature": standins.RESET_REQUIRED}, "needs a reset"),
        ({"MemoryInfo": standins.GPU_IS_LOST}, "has fallen off the bus"),
    ],
)
def test_a_proven_fault_fails(machine, answers, words):
    judgement = verdict(machine.has(spoiled(**answers)).run(2))
    (failure,) = judgement.failures
    assert (failure.cause, failure.ranks, judgement.warnings) == ("gpu_hardware", [1], [])
    assert failure.summary.startswith("GPU 0000:2a:00.0 on n1 ")
    assert words in failure.summary


@pytest.mark.parametrize(
    ("answers", "cause", "words"),
    [
        ({"RemappedRows": "0 1 1 0"}, "gpu_degraded", "remapped at its next reset"),
        ({"RemappedRows": None, "RetiredPagesPendingStatus": 1}, "gpu_degraded", "remapped at its next reset"),
        ({"Field230": 3}, "gpu_degraded", "drained"),
        ({"CurrentClocksEventReasons": 0x4C, "Temperature": 91}, "gpu_degraded", "(hardware, hardware thermal) at 91"),
        ({"CurrentClocksEventReasons": None, "CurrentClocksThrottleReasons": 0x80}, "gpu_degraded", "power brake"),
        ({"CurrPcieLinkWidth": 4}, "gpu_degraded", "x4 under load, and should have x16"),
        ({"NvLinks": "110011111111111111"}, "gpu_degraded", "16 active NVLinks, where others of its model have 18"),
        ({"FabricInfo": "2 0"}, "fabric_manager", "in progress"),
        ({"FabricInfo": "3 23"}, "fabric_manager", "NVML error 23"),
        ({"Processes": f"4000000 {60 * GIB}"}, "gpu_busy", "process 4000000 holds 60 GiB"),
        ({"MemoryInfo": f"{80 * GIB} {70 * GIB}"}, "gpu_busy", "cannot be seen from here"),
    ],
)
def test_a_doubt_warns(machine, answers, cause, words):
    judgement = verdict(machine.has(spoiled(**answers)).run(2))
    (warning,) = judgement.warnings
    assert (warning.cause, warning.ranks, judgement.failures) == (cause, [1], [])
    assert words in warning.summary


def test_a_reading_that_is_refused_is_unknown(machine):
    refused = dict.fromkeys(["EccUncorrected", "RemappedRows", "NvLinks", "Field230"], standins.NO_PERMISSION)
    assert is_silent(machine.has(spoiled(**refused, Temperature=standins.UNKNOWN)).run(2))


def test_a_slow_gpu(machine):
    machine.seconds[2] = 0.003
    (warning,) = verdict(machine.has(server(3)).run(3)).warnings
    assert (warning.cause, warning.ranks) == ("slow_device", [2])


def test_a_rank_is_charged_with_the_gpu_that_cuda_gave_it(machine):
    every = server()
    every[4]["EccUncorrected"] = every[0]["EccUncorrected"] = 1
    judgement = verdict(machine.has(every, visible=[every[5], every[4]]).run(2))
    (failure,) = judgement.failures
    assert (failure.ranks, [gpu.uuid for gpu in failure.gpus]) == ([1], [every[4]["UUID"]])
    assert ["0000:1a:00.0" in note and "no rank is using it" in note for note in judgement.notes] == [True]


def test_a_mig_instance_is_traced_to_its_parent(machine):
    (parent,) = server(1)
    parent.update(MigMode=1, MemoryInfo=standins.NO_PERMISSION)
    evidence = machine.has([parent], visible=[parent | {"UUID": server(2)[1]["UUID"]}]).run(1)
    assert is_silent(evidence)
    gpu = evidence.ranks[0].records["gpu"]
    assert (gpu["uuid"], gpu["instance"]) == (parent["UUID"], server(2)[1]["UUID"])


@pytest.mark.parametrize("answer", [standins.GPU_IS_LOST, standins.UNKNOWN])
def test_a_lost_gpu_that_no_rank_uses_only_warns(machine, answer):
    every = spoiled(Handle=answer)
    judgement = verdict(machine.has(every, visible=every[:1]).run(1))
    assert (judgement.failures, [warning.cause for warning in judgement.warnings]) == ([], ["gpu_hardware"])


def test_a_gpu_that_is_fenced_off_is_not_listed(machine):
    machine.has(spoiled(Handle=standins.NO_PERMISSION))
    assert len(nvml.survey()) == 1


def test_two_ranks_with_one_visible_gpu(machine):
    (failure,) = verdict(machine.has(server(1)).run(2)).failures
    assert (failure.cause, failure.ranks) == ("duplicate_gpu", [0, 1])


def test_more_ranks_than_gpus(machine):
    assert [rank.cause for rank in machine.has(server(2)).run(3).ranks] == [None, None, "invalid_device"]


@pytest.mark.parametrize(("backend", "dtype"), [("gloo", torch.float32), ("nccl", torch.float16)])
def test_one_wrong_element_is_caught(machine, monkeypatch, backend, dtype):
    multiply = torch.Tensor.__matmul__

    def faulty(a, b):
        product = multiply(a, b)
        product[5, 7] += a.dtype == dtype
        return product

    assert machine.has(server(1)).run(1, backend).ranks[0].state == "done"
    monkeypatch.setattr(torch.Tensor, "__matmul__", faulty)
    (rank,) = machine.run(1, backend).ranks
    assert rank.cause == "wrong_result"
    assert rank.error.startswith("GPU 0000:1a:00.0: float16 matmul: 1 of " if backend == "nccl" else "float32 matmul")


def test_every_partial_sum_of_the_full_size_matmul_is_exact_in_float16():
    *_, of_one_tile = matmul.operands(1, torch.device("cpu"), torch.int64)
    assert matmul.MOST_TILES * of_one_tile.abs().max() + 2 * matmul.TILE <= 2048


def test_a_full_gpu_names_who_holds_it(machine, monkeypatch):
    def refuse(_):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(torch.cuda, "set_device", refuse)
    monkeypatch.setattr(os, "getpid", lambda: 0)  # this process, which has libcuda loaded, plays the other
    machine.has([server(1)[0] | {"Processes": f"{os.readlink('/proc/self')} {79 * GIB} 1 {GIB // 2}"}])
    (rank,) = machine.run(1).ranks
    assert rank.cause == "gpu_out_of_memory"
    assert f"user {getpass.getuser()}) holds 79 GiB, process 1 " in rank.error


@pytest.mark.parametrize(
    ("init", "problem"),
    [(standins.DRIVER_NOT_LOADED, "driver_not_loaded"), (standins.VERSION_MISMATCH, "version_mismatch")],
)
def test_nvml_that_does_not_start(machine, init, problem):
    machine.has(server(1), init=init)
    assert (nvml.driver(), nvml.survey()) == (nvml.Driver(problem), [])


def test_without_pynvml_the_gpus_are_still_tested_and_a_note_says_what_was_not(machine, monkeypatch):
    monkeypatch.setattr(nvml, "pynvml", None)
    judgement = verdict(machine.has(server(1)).run(2))
    assert [failure.cause for failure in judgement.failures] == ["duplicate_gpu"]
    assert judgement.notes == ["GPU health was not read on n1: nvidia-ml-py is not installed."]


def test_the_driver_version_comes_from_nvml_where_no_file_has_it(machine, tmp_path):
    machine.has(server(1))
    assert gpus.driver_version(tmp_path) == "580.95.05"


def test_the_post_mortem_copies_between_the_jobs_own_gpus(machine, monkeypatch):
    def first_line():
        return postmortem.evidence_lines(machine.run(1, file="_postmortem.py", local_ranks=[0, 1, 2]))[0]

    machine.has(server())
    assert "all 6 plain copies between GPUs, without NCCL, were correct" in first_line()
    monkeypatch.setattr(torch.Tensor, "copy_", lambda target, _: target)  # as when the IOMMU drops the writes
    assert "6 of 6 plain copies between GPUs, without NCCL, delivered wrong data" in first_line()
