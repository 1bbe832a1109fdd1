"""What the probes compute, with answers known in advance at a cost that does not grow with the job."""
