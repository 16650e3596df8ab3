"""Submits and requeues SLURM jobs."""
