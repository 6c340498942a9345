"""Results in plain words, no stronger than their intervals and controls allow."""

from cogex.report.records import Plain

#: A model that picks one position this often is not reading the options.
STUCK = 0.8


def share(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def number(value: float | None, form: str = ".3g") -> str:
    return "-" if value is None else format(value, form)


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


def lens_finding(record: Plain) -> str:
    """Where the head reads the answer, and from where a probe reads more."""
    curve, layers = record["lens"], record["layers"]
    peak = curve.index(max(curve))
    above = [
        n
        for n, (low, _) in zip(layers, record["lens_interval"], strict=True)
        if low > record["chance"]
    ]
    lines = [
        f"The lens ends at {share(curve[-1])} (95% interval {span(record['lens_interval'][-1])}), "
        f"and is highest at layer {layers[peak]}, {share(curve[peak])}. Its interval is above "
        f"chance ({share(record['chance'])}) at {len(above)} of {len(layers)} layers."
    ]
    if (same := record["commonest_pick"][-1]) >= STUCK:
        lines[0] += f" The last layer picks one and the same position for {same:.0%} of questions."
    for probe in record["probes"]:
        if not probe["clears_control"]:
            verdict = "does not clear its control, so it shows no known answer to lose"
        elif probe["unsaid_from"] is None:
            verdict = "is not above the lens's interval at its selected layer, so no loss is shown"
        else:
            verdict = (
                f"is above the lens's interval at layers {probe['unsaid_from']} to "
                f"{probe['unsaid_to']}: there the states hold more than the head gives out"
            )
        lines.append(f"{probe['method']} {verdict}.")
    return "\n".join(lines)


def redundancy_findings(record: Plain) -> list[str]:
    """The norm's fit, Claim C.4's bound, and how well angles predict the measured damage."""
    lines = []
    if record.get("norm_exponent") is not None:
        lines.append(
            f"The best fit of the norm to the square root of L is {record['norm_scale']:.3g} √L "
            f"(R² {number(record['norm_r_squared'], '.2f')}). A free fit gives the exponent "
            f"{record['norm_exponent']:.2f}, where Lemma C.3 gives 0.5."
        )
    if blocks := [b for b in record["blocks"] if b.get("adjacent_cosine") is not None]:
        below = [str(b["block"]) for b in blocks if b["adjacent_cosine"] < b["cosine_bound"]]
        lines.append(
            f"The adjacent cosine meets Claim C.4's bound at {len(blocks) - len(below)} of "
            f"{len(blocks)} blocks" + (f", but not at {', '.join(below)}." if below else ".")
        )
    if record.get("rank_correlation") is not None:
        lines.append(
            f"Over the trials of {record['ranked_run']}, the rank correlation of the angle with "
            f"the measured KL is {record['rank_correlation']:.2f}."
        )
    return lines
