"""Comparing the versions of torch and NCCL."""

import re


def release(version: object) -> tuple[int, ...]:
    """Major and minor, so that a vendor's "2.8.0a0+5228986" counts as 2.8. Empty for None."""
    return tuple(map(int, re.findall(r"[0-9]+", str(version))[:2]))
