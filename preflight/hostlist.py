"""Slurm's host list notation, `gpu[01-04,07]`, in both directions."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable

_MOST_HOSTS = 1_000_000
_NUMBERED = re.compile(r"(.*?)([0-9]{1,18})", re.DOTALL)


def natural_key(name: str) -> list[tuple[str, int]]:
    """Sorts node2 before node10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]{0,18})", name)]


def in_order(names: Iterable[str]) -> list[str]:
    """Each name once, node2 before node10."""
    return sorted(set(names), key=natural_key)


def fold_numbers(numbers: Iterable[int], width: int = 0) -> str:
    """[0, 1, 2, 5] gives "0-2,5"."""
    spans = []
    for _, run in itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]):
        first, *rest = (f"{number:0{width}}" for _, number in run)
        spans.append(f"{first}-{rest[-1]}" if rest else first)
    return ",".join(spans)


def fold(names: Iterable[str]) -> str:
    """The names as one list that `sbatch --exclude` takes."""
    unique = set(names)
    numbered = [match.groups() for name in unique if (match := _NUMBERED.fullmatch(name))]
    padded = {(stem, len(digits)) for stem, digits in numbered if digits != str(int(digits))}
    families: dict[tuple[str, int], list[int]] = defaultdict(list)
    for stem, digits in numbered:
        families[stem, len(digits) if (stem, len(digits)) in padded else 0].append(int(digits))
    parts = [name for name in unique if not _NUMBERED.fullmatch(name)]
    for (stem, width), numbers in families.items():
        spans = fold_numbers(numbers, width)
        parts.append(f"{stem}[{spans}]" if len(numbers) > 1 else stem + spans)
    return ",".join(sorted(parts, key=lambda part: natural_key(part.replace("[", ""))))


def expand(hostlist: str) -> list[str]:
    """The names in a list, in its order. Raises ValueError if it is malformed."""
    item = r"(?:[^\[\],\s]|\[[^\[\]]+\])+"
    if not re.fullmatch(rf"{item}(?:,{item})*", hostlist):
        raise ValueError(f"{hostlist!r} is not a host list")
    names: list[str] = []
    for pattern in re.findall(item, hostlist):
        pieces = re.split(r"\[(.*?)\]", pattern)
        choices = [_expand_spans(piece) if position % 2 else [piece] for position, piece in enumerate(pieces)]
        names += map("".join, itertools.islice(itertools.product(*choices), _MOST_HOSTS + 1))
        if len(names) > _MOST_HOSTS:
            raise ValueError(f"{hostlist!r} names over {_MOST_HOSTS} hosts")
    return names


def _expand_spans(spans: str) -> list[str]:
    numbers: list[str] = []
    for span in spans.split(","):
        match = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", span)
        if not match or not 0 <= int(match[2] or match[1]) - int(match[1]) <= _MOST_HOSTS:
            raise ValueError(f"{span!r} is not a range of host numbers")
        numbers += (f"{number:0{len(match[1])}}" for number in range(int(match[1]), int(match[2] or match[1]) + 1))
    return numbers
