"""After a failure: the experiments."""

from preflight.runner.cluster import Outcome
from preflight.runner.lead import Lead


async def investigate(lead: Lead, first: Outcome) -> None:
    lead.announce()
