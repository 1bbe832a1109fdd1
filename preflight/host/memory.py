"""How much host memory is left, and whether it ran out."""

import re
from pathlib import Path

import psutil


def available_memory(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """What this process may still take, within the limit that Slurm or a container sets."""
    available: int = psutil.virtual_memory().available
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit_file = "memory.limit_in_bytes" if controllers else "memory.max"
        own = Path(group.lstrip("/"))
        for folder in (cgroups / controllers / ancestor for ancestor in (own, *own.parents)):
            if (limit := _read(folder / limit_file).strip()).isdigit():
                # Not memory.current: it counts the page cache, which the kernel gives back.
                usage = dict(entry.split() for entry in _read(folder / "memory.stat").splitlines())
                available = min(available, int(limit) - int(usage.get("anon") or usage.get("total_rss") or 0))
    return max(available, 0)


def oom_kills() -> int:
    """How many processes the kernel has killed for memory since it booted, under a cgroup's limit too."""
    match = re.search(r"^oom_kill (\d+)", _read(Path("/proc/vmstat")), re.MULTILINE)
    return int(match[1]) if match else 0


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
