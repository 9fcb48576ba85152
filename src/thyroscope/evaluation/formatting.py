"""Format metrics with their confidence intervals."""

from collections.abc import Sequence

from thyroscope.evaluation.metrics import Json


def format_metric(value: float | None, interval: Sequence[float] | None = None) -> str:
    """Format `value` and its `interval` as in "0.851 (0.79 to 0.90)". An undefined value is a dash."""
    if value is None:
        return "–"
    return f"{value:.3f}" + (f" ({interval[0]:.2f} to {interval[1]:.2f})" if interval else "")


def format_proportion(proportion: Json) -> str:
    """Format the output of `estimate_proportion` as in "9 of 10, 90% (55 to 100%)"."""
    if not proportion["of"]:
        return "–"
    low, high = proportion["interval"]
    return f"{proportion['count']} of {proportion['of']}, {proportion['share']:.0%} ({100 * low:.0f} to {high:.0%})"
