"""Results as Markdown rows, printed as they come."""


class Table:
    def __init__(self, *columns):
        self.exit_code = 0
        self._print([*columns, "goal"])
        self._print(["---"] * (len(columns) + 1))

    def add(self, *cells, met):
        """`met` is None for a figure that has no goal."""
        self._print([*cells, "" if met is None else "met" if met else "MISSED"])
        self.exit_code |= met is not None and not met

    def _print(self, cells):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
