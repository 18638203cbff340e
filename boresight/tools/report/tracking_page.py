"""The HTML report of `track`, and its chart."""

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from boresight.radio.link import MAX_BITS_PER_HZ, SHANNON_EFFICIENCY
from boresight.tools.report import tracking
from boresight.tools.report.page import TEMPLATES, create_chart, to_data_url

_MARKERS = "sD^vPX*"


def plot_loss_by_budget(result: tracking.TrackResult) -> Figure:
    title = f"Closed loop, {'simulated' if result.simulated else 'measured'} data"
    figure, axes = create_chart("Probes a step", "Signal lost (dB)", title)
    probes, loss_db = zip(*((p.beams_per_step, p.loss_db) for p in result.curve), strict=True)
    axes.plot(probes, loss_db, "o-", label="Tracker", linewidth=2, zorder=3)
    for marker, (name, scores) in zip(_MARKERS, result.baselines.items(), strict=False):
        label = tracking.BASELINE_LABELS[name]
        axes.plot(scores.beams_per_step, scores.loss_db, marker, label=label, clip_on=False)
    axes.set_xscale("symlog", base=2, linthresh=1, linscale=0.5)
    axes.set_yscale("symlog", linthresh=0.01, linscale=0.3)
    axes.set(xlim=(0, 1.3 * axes.get_xlim()[1]), ylim=(0, 1.5 * axes.get_ylim()[1]))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=8)
    return figure


def render_tracking_report(result: tracking.TrackResult, chart: Figure) -> str:
    return TEMPLATES.get_template("tracking.html").render(
        result=result,
        current=result.baselines[tracking.CURRENT_SCHEME],
        given=result.assumptions,
        labels=tracking.BASELINE_LABELS,
        format_db=tracking.format_db,
        budget_tolerance_db=tracking.BUDGET_TOLERANCE_DB,
        failure_share=1 - tracking.FAILURE_WITHIN_1DB,
        efficiency=SHANNON_EFFICIENCY,
        max_bits=MAX_BITS_PER_HZ,
        chart=to_data_url(chart),
    )
