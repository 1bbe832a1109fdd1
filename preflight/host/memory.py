"""How much host memory is left, and whether it ran out."""

import re
from pathlib import Path

import psutil

from preflight.host import sysfs


def available_memory(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """What this process may still take, within the limit that Slurm or a container sets."""
    available: int = psutil.virtual_memory().available
    for line in _lines(membership):
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit_file = "memory.limit_in_bytes" if controllers else "memory.max"
        own = Path(group.lstrip("/"))
        for folder in (cgroups / controllers / ancestor for ancestor in (own, *own.parents)):
            if (limit := sysfs.number(folder / limit_file)) is not None:
                # Not memory.current: it counts the page cache, which the kernel gives back.
                usage = dict(entry.split() for entry in _lines(folder / "memory.stat"))
                available = min(available, limit - int(usage.get("anon") or usage.get("total_rss") or 0))
    return max(available, 0)


def oom_kills() -> int:
    """How many processes the kernel has killed for memory since it booted, under a cgroup's limit too."""
    match = re.search(r"^oom_kill (\d+)", sysfs.text(Path("/proc/vmstat")) or "", re.MULTILINE)
    return int(match[1]) if match else 0


def _lines(path: Path) -> list[str]:
    return (sysfs.text(path) or "").splitlines()
