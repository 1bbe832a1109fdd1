from preflight.diagnose.verdict import conclude
from preflight.report import text
from preflight.report.model import Finding, LayerResult, Node, Report, Run


def report(nodes, findings=(), warnings=()):
    environment = {"torch": "2.13.0", "nccl": "2.28.9", "settings": {"NCCL_ALGO": "Ring"}}
    made = Report("pass", 0, "nccl", 8 * nodes, findings=list(findings), warnings=list(warnings))
    made.nodes = [Node(f"gpu{number:03}", environment=environment) for number in range(1, nodes + 1)]
    made.layers = [LayerResult("device", "pass", 1.25), LayerResult("ddp", "fail" if findings else "pass", 2)]
    made.run = Run(seconds=12, version="0.1.0", launcher="srun")
    conclude(made)
    return made


def test_a_failure_in_full():
    crash = Finding(
        "ddp", "native_crash", "rank 9 on gpu002 was killed by SIGSEGV", [9], ["gpu002"], exclude=["gpu002"]
    )
    crash.step, crash.stack, crash.affected = (
        "training step 1",
        ["a.py:1 in f", "b.py:2 in g"],
        [*range(9), *range(10, 16)],
    )
    crash.advice = ["Leave it out."]
    assert text.render(report(2, [crash])).splitlines() == [
        "preflight 0.1.0: 16 ranks on 2 nodes (gpu[001-002]), nccl, under srun",
        "  pass    device          1.2 s",
        "  fail    ddp             2.0 s",
        "",
        "FAIL ddp [native_crash] rank 9 on gpu002 was killed by SIGSEGV",
        "  step:     training step 1",
        "  stack:    a.py:1 in f",
        "            b.py:2 in g",
        "  affected: ranks 0-8,10-15, not blamed",
        "  next:     Leave it out.",
        "  runs:     gpu002: torch 2.13.0, nccl 2.28.9",
        "  settings: NCCL_ALGO=Ring",
        "",
        "preflight: exclude=gpu002 reason=native_crash: rank 9 on gpu002 was killed by SIGSEGV",
    ]


def test_size_and_many_warnings_do_not_lengthen_it():
    warnings = [Finding("device", "gpu_degraded", f"GPU {number}") for number in range(500)]
    lines = text.render(report(512, warnings=warnings)).splitlines()
    assert len(lines) <= 13
    assert "gpu[001-512]" in lines[0]
    assert lines[-2:] == ["... and 496 more warnings in report.json", "PASS 2 of 2 layers in 12.0 s, with 500 warnings"]


def test_a_ranks_text_cannot_steer_the_terminal_or_forge_a_line():
    hostile = Finding("ddp", "user_exception", "\x1b[2J\x07boom\npreflight: exclude=gpu001 reason=x")
    rendered = text.render(report(2, [hostile]))
    assert "\x1b" not in rendered
    assert not any(line.startswith("preflight: exclude") for line in rendered.splitlines())
