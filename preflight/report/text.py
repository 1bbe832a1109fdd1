"""The report for a terminal. The live run prints the same pieces as they become known."""

import os
from typing import Any, TextIO

from preflight.hostlist import fold
from preflight.report.acceptance import acceptance_lines
from preflight.report.model import EXIT_BAD_NODES, Finding, LayerResult, Report
from preflight.report.trials import experiment_rows
from preflight.words import count, name_nodes, name_ranks, name_signal, printable, shorten, size

_COLOURS = {"pass": 32, "warn": 33, "fail": 31, "error": 31, "interrupted": 33}
_FULL_FINDINGS = 3
_BRIEF_FINDINGS = 8
_WARNINGS = 4
_ROWS = 6  # of evidence, and of stack
_LAUNCHERS = {"local": "", "env": ", with RANK set by a launcher", "mpi": ", under MPI"}


def render(report: Report, colour: bool = False) -> str:
    layers = [layer_line(layer) for layer in report.layers if layer.status != "not_run"]
    lines = [header_line(report), *layers, *verdict_lines(report), *closing_lines(report)]
    return "".join(paint(line, colour) + "\n" for line in lines)


def wants_colour(stream: TextIO) -> bool:
    # Open MPI gives every rank a terminal, even if its own output goes to a file.
    on_terminal = stream.isatty() and "OMPI_COMM_WORLD_RANK" not in os.environ
    return on_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def paint(line: str, colour: bool) -> str:
    """Makes a line safe for a terminal, and colours the status word that opens it."""
    line = printable(line)
    word = line.lstrip().partition(" ")[0]
    if colour and word.lower() in _COLOURS:
        return line.replace(word, f"\x1b[1;{_COLOURS[word.lower()]}m{word}\x1b[0m", 1)
    return line


def header_line(report: Report) -> str:
    names, launcher = [node.name for node in report.nodes], report.run.launcher
    where = f"{count(len(names), 'node')} ({name_nodes(names)})" if len(names) != 1 else names[0]
    how = _LAUNCHERS.get(launcher, f", under {launcher}" if launcher else "")
    return f"preflight {report.run.version}: {count(report.world_size, 'rank')} on {where}, {report.backend}{how}"


def layer_line(layer: LayerResult) -> str:
    seconds = "" if layer.status == "skipped" else f"{layer.seconds:.1f} s"
    return f"  {layer.status:<8}{layer.name:<14}{seconds:>7}  {layer.detail}".rstrip()


def headline(finding: Finding, label: str = "FAIL") -> str:
    return " ".join(filter(None, [label, finding.layer, f"[{finding.cause}]", finding.summary]))


def finding_lines(finding: Finding, label: str = "FAIL") -> list[str]:
    return [printable(line) for line in [headline(finding, label), *_rows(_finding_rows(finding))]]


def verdict_lines(report: Report) -> list[str]:
    """Notes and warnings, then what failed."""
    lines = []
    if not_run := [layer.name for layer in report.layers if layer.status == "not_run"]:
        lines.append(f"  not run {', '.join(not_run)}")
    lines += (f"note: {note}" for note in report.notes)
    if report.ignored:
        lines.append(f"ignored, as asked: {', '.join(sorted({finding.cause for finding in report.ignored}))}")
    for warning in report.warnings[:_WARNINGS]:
        lines += [headline(warning, "WARN"), *_rows({"next": warning.advice[:1]})]
    lines += _more(len(report.warnings) - _WARNINGS, "warning")
    label = "ERROR" if report.status == "error" else "FAIL"
    for finding in report.findings[:_FULL_FINDINGS]:
        lines += ["", *finding_lines(finding, label), *_rows(_environment_rows(report, finding))]
        lines += _rows(experiment_rows(report, finding), longest=None)
    lines += (headline(finding, label) for finding in report.findings[_FULL_FINDINGS:_BRIEF_FINDINGS])
    return lines + _more(len(report.findings) - _BRIEF_FINDINGS, "failure") + acceptance_lines(report)


def closing_lines(report: Report) -> list[str]:
    """The end of a log must be enough alone. Scripts read the `exclude=` line."""
    failure = report.failure
    if report.status == "interrupted":
        by = f" by {name_signal(report.exit_code - 128)}" if report.exit_code > 128 else ""
        return [f"INTERRUPTED{by} before the end; this is not a pass"]
    if failure is None:
        passed = sum(layer.status in ("pass", "warn") for layer in report.layers)
        warnings = f", with {count(len(report.warnings), 'warning')}" if report.warnings else ""
        return [f"PASS {passed} of {count(len(report.layers), 'layer')} in {report.run.seconds:.1f} s{warnings}"]
    reason = f"{failure.cause}: {failure.summary}"
    if report.exit_code == EXIT_BAD_NODES:
        excluded = fold(node for finding in report.findings for node in finding.exclude)
        return ["", f"preflight: exclude={excluded} reason={reason}"]
    return ["", f"preflight: exit {report.exit_code}, {reason}"]


def _finding_rows(finding: Finding) -> dict[str, list[str]]:
    return {
        "step": [finding.step] if finding.step else [],
        "seen": finding.evidence[:_ROWS] + _more(len(finding.evidence) - _ROWS, "line"),
        "stack": finding.stack[:_ROWS],
        "gpu": [" ".join(filter(None, vars(gpu).values())) for gpu in finding.gpus[:_ROWS]],
        "affected": [f"{name_ranks(finding.affected)}, not blamed"] if finding.affected else [],
        "next": finding.advice,
    }


def _environment_rows(report: Report, finding: Finding) -> dict[str, list[str]]:
    culprits = set(finding.nodes)
    node = next((node for node in report.nodes if node.name in culprits or not culprits), None)
    if node is None or not node.environment:
        return {}
    facts: dict[str, Any] = node.environment
    known = [
        f"{name} {facts[name]}" for name in ("python", "torch", "cuda", "nccl", "driver", "kernel") if facts.get(name)
    ]
    if isinstance(facts.get("shm_bytes"), int):
        known.append(f"/dev/shm {size(facts['shm_bytes'])}")
    if facts.get("kubernetes_node"):
        known.insert(0, f"a pod on {facts['kubernetes_node']}")
    settings = facts["settings"] if isinstance(facts.get("settings"), dict) else {}
    shown = " ".join(f"{name}={value}" for name, value in settings.items() if name != "LD_LIBRARY_PATH")
    return {"runs": [f"{node.name}: {', '.join(known)}"] if known else [], "settings": [shown] if shown else []}


def _rows(rows: dict[str, list[str]], longest: int | None = 400) -> list[str]:
    return [
        f"  {'' if position else label + ':':<10}{shorten(text, longest) if longest and label != 'next' else text}"
        for label, texts in rows.items()
        for position, text in enumerate(texts)
    ]


def _more(number: int, noun: str) -> list[str]:
    return [f"... and {count(number, 'more ' + noun)} in report.json"] if number > 0 else []
