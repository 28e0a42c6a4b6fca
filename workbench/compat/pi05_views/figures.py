from workbench.studies.pi05_views.plots import (
    ablations,
    camera_cost,
    control_rate,
    cosines,
    errors,
    latency,
    stage_floors,
    stages,
)

__all__ = ["ablations", "camera_cost", "control_rate", "cosines", "errors", "latency", "stage_floors", "stages"]
