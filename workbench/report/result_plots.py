"""The plot that each call's result shows."""

from workbench.analysis.check_result import PortCheck
from workbench.analysis.measure import Measurement
from workbench.analysis.predict import Prediction
from workbench.analysis.profile import Profile
from workbench.analysis.search_result import PrecisionSearch
from workbench.analysis.sweep_result import Sweep
from workbench.core import display
from workbench.core.result import Result
from workbench.report import plots, prediction_plots, profile_plots, search_plots, sweep_plots


def draw(result: Result) -> plots.Plot | None:
    match result:
        case Measurement():
            rows = [result.row, *([result.reference.row] if result.reference else [])]
            return plots.time_against_floor(display.table(rows), by=["variant" if "variant" in result.row else "dtype"])
        case PortCheck():
            return plots.error_by_depth(result.layers)
        case Prediction():
            return prediction_plots.against_deadline(result)
        case Profile():
            return profile_plots.overview(result.ops, with_gaps=not result.timeline.captured)
        case PrecisionSearch():
            return search_plots.overview(result)
        case Sweep():
            return sweep_plots.overview(result)
    return None
