"""Supervisors, workers, the store between them, and the trials that they run."""
