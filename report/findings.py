"""Results in plain words, no stronger than their intervals and controls allow."""

from cogex.report.records import Plain


def share(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def span(bounds: list[float], *, signed: bool = False) -> str:
    sign = "+" if signed else ""
    return f"{bounds[0]:{sign}.2f} to {bounds[1]:{sign}.2f}"


def probe_finding(probe: Plain) -> str:
    """How a probe's score stands to its controls."""
    opening = f"{probe['method']} scores {share(probe['accuracy'])} at layer {probe['layer']}"
    band = f"its control band ({probe['control_kind']}, {span(probe['control'])})"
    if probe["clears_control"]:
        longest = probe["longest_choice"] or 0
        caveat = f", but picking the longest choice scores {share(longest)}"
        return f"{opening}, above {band}{caveat if longest >= probe['accuracy'] else ''}."
    if probe["accuracy"] > probe["control"][1]:
        return f"{opening}, no better than chance."
    place = "below" if probe["accuracy"] < probe["control"][0] else "inside"
    return f"{opening}, {place} {band}."


def gap_finding(probe: Plain, gap: Plain) -> str:
    """Whether a probe shows that the model knows more than one strategy gets it to say."""
    size = f"{gap['gap']:+.3f} (95% interval {span(gap['gap_interval'], signed=True)})"
    against = f"Against {gap['strategy']}"
    if not probe["clears_control"]:
        return "So this probe shows no gap."
    if gap["gap_interval"][1] < 0:
        return f"{against} there is no gap: the model says more than this probe reads, {size}."
    if not gap["gap_claimed"]:
        return f"{against} no gap is shown: the difference, {size}, may be zero."
    found = f"{against} there is a gap of {size}"
    if gap["gap_at_chance"] == gap["gap"]:
        return f"{found}."
    fair = f"{gap['gap_at_chance']:+.3f} ({span(gap['gap_at_chance_interval'], signed=True)})"
    if gap["gap_at_chance_interval"][0] > 0:
        return f"{found}; with unreadable replies scored at chance it is still {fair}."
    return f"{found}, but it may come from unreadable replies: scored at chance, they leave {fair}."
