"""Maps steps to fractions of the schedule."""

from dataclasses import dataclass

from sslkit.methods import Progress

REPLAN_EVERY = 20


@dataclass(frozen=True)
class StepSchedule:
    """A straight line from an anchor to the end. Replanning moves the anchor, so the schedule never jumps."""

    total_steps: int
    anchor_step: int = 0
    anchor_fraction: float = 0.0

    def get_fraction(self, step: float) -> float:
        if step >= self.total_steps:
            return 1.0
        ahead = (step - self.anchor_step) / (self.total_steps - self.anchor_step)
        return self.anchor_fraction + (1 - self.anchor_fraction) * ahead

    def get_progress(self, step: int) -> Progress:
        return Progress(step, self.total_steps, self.get_fraction(step))

    def fit_to_duration(self, step: int, seconds_left: float, seconds_per_step: float) -> "StepSchedule":
        """The plan from `step` on that ends when the time does."""
        return StepSchedule(step + max(0, int(seconds_left / seconds_per_step)), step, self.get_fraction(step))


def is_replanning_step(step: int) -> bool:
    """Often at first, while the speed is unknown."""
    return step % REPLAN_EVERY == 0 or (step < REPLAN_EVERY and step.bit_count() == 1)
