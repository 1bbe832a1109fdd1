"""The stages of an acceptance run, in order."""

from dataclasses import dataclass, field

from preflight.accept import alone, pairs, requirements, together
from preflight.accept.ledger import Ledger
from preflight.diagnose.evidence import Judgement
from preflight.runner.lead import Lead
from preflight.suite.plan import add_caveats

_STAGES = ("within_node", "pairs", "rails", "together")
OWN_LAYERS = (*_STAGES, "soak", "profile", "speed", "collectives")


@dataclass(frozen=True)
class Order:
    """What the user asked of `accept`, beyond the options of any run."""

    profile: requirements.Profile = field(default_factory=dict)
    soak_seconds: float = 0
    pair_seconds: float = 1800

    async def __call__(self, lead: Lead) -> None:
        optional = ["soak"] * bool(self.soak_seconds) + ["profile"] * bool(self.profile)
        ledger = Ledger(lead, [*_STAGES, *optional])
        if not alone.call_roll(ledger):
            return
        add_caveats(lead)
        await self._test(ledger)
        if self.profile:
            self._hold_to_profile(ledger)
        # A node whose peers are all out has shown nothing of its network, and not tested is not passed.
        passed = [node.name for node in lead.report.nodes if node.layers.get("together") in ("pass", "warn")]
        if len(passed) == 1 and (len(ledger.ranks) > 1 or lead.report.world_size > len(lead.cluster.ranks)):
            lead.report.notes.append(f"{passed.pop()} is undecided, since no sound node was left to test it with.")
        ledger.close(node for node in passed if node in ledger.remaining)

    async def _test(self, ledger: Ledger) -> None:
        ledger.begin("alone")
        ledger.estimates["soak"] = self.soak_seconds
        if ledger.remaining:
            await alone.test(ledger, self.pair_seconds)
            await together.network(ledger)
        ledger.finish_summaries()
        if ledger.remaining:
            await pairs.within_nodes(ledger, self.profile)
            await pairs.all_pairs(ledger, self.profile, self.pair_seconds)
            await pairs.rails(ledger, self.profile)
        ledger.set_aside_the_rejected()
        ledger.settle_links()
        if ledger.remaining:
            await together.everyone(ledger, self.profile)
        if ledger.remaining and self.soak_seconds:
            await together.soak(ledger, self.soak_seconds)

    def _hold_to_profile(self, ledger: Ledger) -> None:
        ledger.begin("profile")
        ledger.lead.save()  # which also brings the nodes' environments into the report
        for requirement, missed in requirements.judge(self.profile, ledger.report):
            ledger.acceptance.requirements.append(requirement)
            for finding in ledger.weigh(Judgement(failures=[missed] if missed else [])):
                if finding.links:
                    ledger.hold_link(finding)
                    ledger.settle_links()
                elif finding.nodes:
                    ledger.reject(finding, finding.nodes, keep_testing=True)
                elif requirement.key == "nodes":  # says nothing against those that came
                    ledger.fail(finding)
                else:
                    ledger.doubt(finding)
        met = sum(requirement.met for requirement in ledger.acceptance.requirements)
        ledger.finish(f"{met} of {len(self.profile)} met", ledger.ranks)
