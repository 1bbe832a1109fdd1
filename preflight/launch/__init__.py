"""Who am I, under torchrun, Slurm, MPI or nothing; handing over to the job."""
