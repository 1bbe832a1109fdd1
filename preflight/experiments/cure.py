"""The search for a workaround, and its proof: the whole job passes twice with it, and fails again without it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from preflight.experiments.conclusions import withdraw_advice
from preflight.experiments.notebook import Ask, Notebook, Ranks, Result, Search, Settings
from preflight.experiments.workarounds import Candidate
from preflight.report.model import Finding, Workaround

_CONTROLS = 2  # one proves it; a second, if there is time, is what exposes most intermittent faults


@dataclass
class Cure:
    """Keeps the finding's workaround up to date, for the search may be stopped after any trial."""

    notebook: Notebook
    job: Ranks
    candidates: Sequence[Candidate]
    finding: Finding
    cause: str | None = None  # as a verified workaround shows it
    _in_vain: list[Settings] = field(default_factory=list)

    def find(self) -> Search[None]:
        """Raises Contradiction if the job passes without any."""
        harmless = []
        for candidate in self.candidates:
            result = yield from self._try("workaround", candidate.env)
            if result.verdict == "pass" and (yield from self._prove(candidate.env)):
                return
            if result.verdict == "fail" or result.got_further:
                harmless.append(candidate)
            if self.finding.workaround and self.finding.workaround.env == candidate.env and not result.got_further:
                self._offer(None)
        # Two faults need two cures, and so does one that has two ways to strike, as P2P falls back to SHM.
        together: dict[str, str | None] = {}
        for candidate in harmless:
            together |= {name: value for name, value in candidate.env.items() if name not in together}
        if together and (yield from self._cures(together)):
            yield from self._prove(together)

    def _try(self, purpose: str, env: Settings) -> Search[Result]:
        (result,) = yield [Ask(purpose, self.job, env, every_layer=True, patient=purpose == "verify")]
        if result.verdict != "pass":
            self._in_vain.append(env)
        return result

    def _cures(self, env: Settings) -> Search[bool]:
        return env not in self._in_vain and (yield from self._try("workaround", env)).verdict == "pass"

    def _offer(self, workaround: Workaround | None) -> None:
        withdraw_advice(self.finding, workaround.env if workaround else {})
        self.finding.workaround = workaround

    def _prove(self, env: Settings) -> Search[bool]:
        """`env` has passed once. False if the search should go on."""
        self._offer(workaround := Workaround(dict(env), verified=False))
        for number in range(_CONTROLS):
            (control,) = yield from self.notebook.run([Ask("control", self.job)])
            if control.verdict != "fail":
                return True  # it fails in another way now, so nothing more can be proven
            if number == 0:
                yield from self._drop_the_needless(workaround)
            again = yield from self._try("verify", workaround.env)
            if again.verdict != "pass":
                self._offer(None)
                self.cause = None
                return False
            self._credit(workaround, again)
        return True

    def _credit(self, workaround: Workaround, again: Result) -> None:
        exact = [each for each in self.candidates if each.env == workaround.env]
        parts = exact or [each for each in self.candidates if each.env.items() & workaround.env.items()]
        workaround.verified, workaround.busbw_gbps = True, again.busbw_gbps
        workaround.reveals = " ".join(dict.fromkeys(each.reveals for each in parts if each.reveals))
        workaround.fix = " ".join(dict.fromkeys(each.fix for each in parts if each.fix))
        self.cause = parts[0].cause if len(parts) == 1 else None

    def _drop_the_needless(self, workaround: Workaround) -> Search[None]:
        """By halves, the costliest first, until no single variable can go."""
        before = None
        while workaround.env != before:
            before, doubted = workaround.env, [list(workaround.env)]
            while doubted:
                names = doubted.pop()
                rest = {name: value for name, value in workaround.env.items() if name not in names}
                if rest and (yield from self._cures(rest)):
                    workaround.env = rest
                elif len(names) > 1:
                    doubted += names[: len(names) // 2], names[len(names) // 2 :]
