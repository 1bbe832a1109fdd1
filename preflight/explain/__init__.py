"""`preflight explain`: from the logs of a failed job to a verdict.

sources (bytes) -> sieve (lines worth reading) -> lines (who wrote them) -> facts -> verdict -> text
"""
