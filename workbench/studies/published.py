"""Latencies that others have published, from params/published_latency.csv. None of them was measured here."""

import pandas as pd

from workbench import files


def latencies(model: str) -> pd.DataFrame:
    """Columns: scope, device, backend, views, ms, kind, source."""
    frame = pd.read_csv(files.catalogue("params", "*.csv")["published_latency"])
    return frame[frame.model == model].drop(columns="model").reset_index(drop=True)
