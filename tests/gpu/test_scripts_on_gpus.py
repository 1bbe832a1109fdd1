"""The scripts of bug reports, in their NCCL form."""

import subprocess
import sys

import pytest

from preflight.report import reproduce
from tests.support import reports

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("layer", ["environment", "network", "ddp", "fsdp2", "all_reduce"])
def test_the_script_passes_on_healthy_gpus(layer, visible, tmp_path):
    report = reports.failing(layer=layer)
    (tmp_path / "repro.py").write_text(reproduce.script(report, report.failure))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={len(visible)}"]
    output = subprocess.check_output([*torchrun, "repro.py"], cwd=tmp_path, text=True, timeout=150)
    assert output.count(": ok") == len(visible)
