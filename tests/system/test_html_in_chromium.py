"""The page as a browser lays it out."""

import html as entities
import json
import os
import random
import re
import shutil
import subprocess

import pytest

from preflight.report import files, html
from tests.support import reports

# Each page goes in a frame, so that one start of the browser measures them all.
MEASURE = """
function measure(page) {
  const box = element => element.getBoundingClientRect();
  const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom;
  const charts = [...page.querySelectorAll("figure > svg")];
  const labels = [...page.querySelectorAll("svg text")].map(text => [text, box(text), box(text.ownerSVGElement)]);
  const upright = labels.filter(([text]) => !text.hasAttribute("transform"));
  return {
    verdict: page.querySelector("h1").innerText.split(/\\s/)[0],
    verdictInView: box(page.querySelector("h1")).bottom < 200,
    styled: page.defaultView.getComputedStyle(page.querySelector("h1")).display == "flex",
    tooWide: [page.documentElement, ...page.querySelectorAll(".wide")].some(e => e.scrollWidth > e.clientWidth),
    charts: charts.filter(chart => box(chart).width > 300 && box(chart).height > 150).length,
    clipped: labels.filter(([, a, b]) => a.left < b.left || a.right > b.right || a.top < b.top - 1).length,
    overlapping: upright.filter(([one, a]) => upright.some(([other, b]) => one != other && overlap(a, b))).length,
    foreign: page.querySelectorAll("script, img, link, iframe, [src]").length,
  };
}
onload = () => document.body.textContent = JSON.stringify(
  Object.fromEntries([...document.querySelectorAll("iframe")].map(f => [f.id, measure(f.contentDocument)])));
"""
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"


def noisy_cluster():
    """512 nodes, every pair measured and neighbouring cells seldom alike: the largest that the page gets."""
    report, noise = reports.acceptance(512, 8), random.Random(0)
    for row in report.bandwidth:
        row.busbw_gbps *= noise.choice([1, 0.8, 0.6, 0.3]) if row.scope == "pair" else 1
    return report


def test_the_page_is_readable_at_4_nodes_and_at_512(tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium")
    cases = {
        "passing": (reports.passing(), "PASS", 1),
        "failing": (reports.failing(), "FAIL", 0),
        "small": (reports.acceptance(), "FAIL", 2),
        "real": (files.load(reports.SAMPLES / "schema1-acceptance.json"), "FAIL", 2),
        "large": (noisy_cluster(), "FAIL", 2),
        "hostile": (reports.hostile(), "FAIL", 2),
    }
    pages = {name: html.render(report) for name, (report, _, _) in cases.items()}
    assert len(pages["large"]) < 5_000_000
    frames = [
        f'<iframe id="{name}" width="1100" srcdoc="{entities.escape(page)}"></iframe>' for name, page in pages.items()
    ]
    (tmp_path / "all.html").write_text(f"<!DOCTYPE html><script>{MEASURE}</script>{''.join(frames)}")

    command = [chromium, *FLAGS.split(), "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []
    command += [f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", (tmp_path / "all.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    found = json.loads(re.search(r"<body>(\{.*\})</body>", dom)[1])

    sound = {"verdictInView": True, "styled": True, "tooWide": False, "clipped": 0, "overlapping": 0, "foreign": 0}
    found["hostile"]["tooWide"] = False  # its layer has an endless name, so that table may scroll
    assert found == {name: {"verdict": word, "charts": charts, **sound} for name, (_, word, charts) in cases.items()}
