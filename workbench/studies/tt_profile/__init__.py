"""What the two notebooks of profiles use. docs/studies.md lists these names."""

from workbench.analysis.profile import Profile
from workbench.core import roofline
from workbench.report import profile_plots
from workbench.report.plots import Plot
from workbench.report.profile_plots import gaps
from workbench.studies.tt_profile.params import AnyParams, Params, record

__all__ = ["AnyParams", "Params", "gaps", "ops_on_roofline", "record"]


def ops_on_roofline(profile: Profile) -> Plot | None:
    card = next(card for card in roofline.cards().values() if card.name == profile.about.device.name)
    return profile_plots.ops_on_roofline(profile.ops, card)
