"""Explains a logged step in text, and recomputes its decisions from the log alone."""

from dataclasses import replace

from boresight.control.log.records import (
    LinkStatus,
    RunRecord,
    StepRecord,
    format_local_time,
    list_degraded,
)
from boresight.data.formatting import join_names
from boresight.models.policies.handover import (
    HandoverDecision,
    HandoverState,
    Rule,
    decide_handover,
)


def apply_handover_rule(
    rule: Rule, state: HandoverState, links: list[LinkStatus]
) -> tuple[HandoverState, HandoverDecision | None]:
    """Return the rule's next state and its decision, whose target is one-based."""
    state, decision = decide_handover(rule, state, tuple(link.reading for link in links))
    return state, decision and replace(decision, target=decision.target + 1)


def find_strongest_beam(link: LinkStatus) -> int | None:
    levels_db = {beam: level for beam, level in link.probed_db.items() if level is not None}
    return max(levels_db, key=levels_db.__getitem__, default=None)


def find_mismatches(step: StepRecord, run: RunRecord) -> list[str]:
    """Return the names of the fields that differ when recomputed from the step's logged inputs.

    The agents' forecasts and the probed powers count as inputs. To recompute them, replay the data.
    """
    unusable = {sensor for sensor, status in step.sensors.items() if not status.usable}
    route = next(route for degraded, route in run.routes if set(degraded) == unusable)
    _, decision = apply_handover_rule(run.rule, step.rule_state, step.links)
    first = step.links[0]
    # The tracker's choice among the measured beams depends on its belief, which is not logged.
    link = step.links[step.rule_state.serving]
    is_measured = (
        step.serving_beam is not None and link.probed_db.get(step.serving_beam) is not None
    )
    derived = {
        "degraded": list_degraded(step.sensors),
        "beam_sensors": route.beam if first.forecast else (),  # an agent that failed used none
        "blockage_sensors": route.blockage if first.p_blocked and not first.from_history else (),
        "station": step.rule_state.serving + 1,
        "serving_beam": step.serving_beam if is_measured else find_strongest_beam(link),
        "decision": decision,
        "handover": bool(decision and decision.hand_over),
    }
    return [name for name, value in derived.items() if getattr(step, name) != value]


def describe_step(step: StepRecord, run: RunRecord) -> list[str]:
    """Return sentences, the handover first. Every number comes from `step` or `run`."""
    lines = [_explain_handover(step, run.rule), _explain_beams(step)]
    if step.p_blocked is not None:
        sensors = () if step.links[step.station - 1].is_overridden else step.blockage_sensors
        lines.append(
            f"From {join_names(sensors, 'past blockages')}, the chance of a "
            f"blockage on the next step was "
            f"{step.p_blocked:.0%}; it counts from {run.rule.blocked_above:.0%}."
        )
    lines += [
        f"Left out: {sensor} ({status.state}), {status.reason.rstrip('.')}."
        for sensor, status in step.sensors.items()
        if not status.usable
    ]
    timestamp = format_local_time(step.at)
    model = f'model "{run.model}" version {run.version}'
    return [
        *lines,
        *step.fallbacks,
        f"Row {step.index} at {timestamp}: {step.source} data, {model}.",
    ]


def _explain_handover(step: StepRecord, rule: Rule) -> str:
    if (decision := step.decision) is None:
        return f"Stayed on station {step.station}, with no other link to compare."
    basis = "by the 3GPP estimate" if step.links[decision.target - 1].estimated else "as measured"
    lead = f"Station {decision.target} stood at {decision.lead_db:+.1f} dB against it, {basis}"
    expectation = (
        f"the expected gain was {decision.gain_db:.1f} dB, "
        f"with {decision.confidence:.0%} confidence"
    )
    if not rule.enabled:
        return f"Stayed on station {step.station}: handover is switched off. {lead}."
    if decision.trigger is None:
        return f"Stayed on station {step.station}: no trigger fired. {lead}; {expectation}."
    duration = f"for at least {rule.persistence_steps} steps in a row"
    offset_db = rule.get_offset_db(step.station - 1, decision.target - 1)
    min_gain_db = offset_db + (rule.ahead.gain_db if rule.ahead else 0)
    cause = {
        "power": (
            f"station {decision.target} led by {rule.margin_db + offset_db:g} dB or more {duration}"
        ),
        "blockage": f"the link was forecast blocked, and station {decision.target} led, {duration}",
        "ahead": f"the gain expected from the blockage forecast passed {min_gain_db:g} dB",
    }[decision.trigger]
    if decision.hand_over:
        move = f"Handed over from station {step.station} to {decision.target}"
        return f"{move} because {cause}. {lead}; {expectation}."
    hold_down = f"{step.rule_state.held_steps} steps of hold-down were left"
    return f"Stayed on station {step.station} although {cause}: {hold_down}. {lead}."


def _explain_beams(step: StepRecord) -> str:
    link, sentences = step.links[step.station - 1], []
    if step.full_sweep:
        sentences.append(f"Every beam was to be swept, because {step.sweep_reason}.")
    if step.serving_beam is None:
        sentences.append("No beam was measured.")
    else:
        sentences.append(
            f"Served beam {step.serving_beam}, the best of {len(link.probed_db)} probed."
        )
    if link.forecast:
        sensors = join_names(step.beam_sensors) if step.station == 1 else "gps"
        top_beams = ", ".join(map(str, link.forecast[0]))
        sentences.append(f"From {sensors}, the likeliest beams on the next step were {top_beams}.")
    return " ".join(sentences)
