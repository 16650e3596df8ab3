"""L-BFGS for a convex objective that is already scaled to a curvature of about 1.

torch's begins with a small step and stops by the largest gradient entry, which wastes most of a warm start.
"""

from collections import deque
from collections.abc import Callable

from torch import Tensor

_MAX_ITERATIONS = 1000
_MAX_HALVINGS = 12
_HISTORY_SIZE = 10


def minimise_lbfgs(objective: Callable[[Tensor], tuple[float, Tensor]], point: Tensor, tolerance: float) -> Tensor:
    """`objective` returns the value and the gradient. Stops when the expected relative gain is below `tolerance`."""
    value, gradient = objective(point)
    history = deque[tuple[Tensor, Tensor, float]](maxlen=_HISTORY_SIZE)
    inverse_curvature = 1.0
    for _ in range(_MAX_ITERATIONS):
        step = -gradient
        alphas = []
        for past_step, gradient_change, product in reversed(history):
            alphas.append(float(past_step @ step) / product)
            step.sub_(gradient_change, alpha=alphas[-1])
        step *= inverse_curvature
        for past_step, gradient_change, product in history:
            step.add_(past_step, alpha=alphas.pop() - float(gradient_change @ step) / product)
        slope = float(gradient @ step)
        if -slope < 2 * tolerance * value and (history or not slope):
            break
        for _ in range(_MAX_HALVINGS):
            next_value, next_gradient = objective(point + step)
            # By convexity, a slope that still falls proves a gain that rounding may hide in the value.
            if next_value <= value + 1e-4 * slope or next_gradient @ step <= 0:
                break
            step = step / 2
            slope = slope / 2
        else:
            break
        gradient_change = next_gradient - gradient
        product = float(step @ gradient_change)
        if product <= 0:
            break  # only rounding is left
        history.append((step, gradient_change, product))
        point = point + step
        value = next_value
        gradient = next_gradient
        inverse_curvature = product / float(gradient_change @ gradient_change)
    return point
