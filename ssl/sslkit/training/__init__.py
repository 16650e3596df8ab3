"""The trainer, with its callbacks, optimizers, schedules and checkpoints."""
