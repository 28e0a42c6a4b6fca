"""bringup.json, for scripts that read the report of the original bring-up."""

import json
import math
from typing import Any

import numpy as np
from scipy.special import entr

from workbench.core import record
from workbench.core.check import check_close
from workbench.core.host import files
from workbench.models.ptv3 import network
from workbench.models.ptv3.network import TOP_K
from workbench.runner import terminal
from workbench.runner.run import Run
from workbench.studies.ptv3_taps.device import Taps
from workbench.studies.ptv3_taps.params import Params

METRICS = ("pcc", "max_abs", "rel_l2", "cosine")
SECTIONS = {"detteacher": "det_teacher", "qhead": "det_qhead_golden_inputs"}


def write_bringup(run: Run[Params], port: Taps, dtype: str | None) -> dict[str, Any]:
    """Write it into the run's folder, and where `json` says. Its headline figures also go into the run's summary."""
    run.require_open()
    p = run.params
    modules = port.reference.modules
    first_bad = next((row["tap"] for row in run.rows if row["status"] == "wrong"), None)
    run.summary |= {"first_bad_tap": first_bad, "dtype": dtype, **_figures(port)}
    report = {"frame": p.frame, "crop": p.crop, "numerics": port.numerics, **run.summary, "taps": {}}
    report |= {key: run.record[key] for key in ("device", "implementation", "weights")}
    report |= {"det_taps": {}} if p.det else {}
    if p.eager_check:
        report.setdefault("replay_vs_eager_seg_equal", None)
    for row in run.rows:
        is_detection = row["tap"] in modules and modules[row["tap"]].part in ("dense", "query")
        report["det_taps" if is_detection else "taps"][row["tap"]] = {name: row.get(name) for name in METRICS}
    for variant in SECTIONS.keys() & port.variants.keys():
        taps = port.variants[variant] if port.has_values else {}
        queries = [tap for tap in network.graph(modules, "query") if tap in taps]
        checks = {tap: check_close(taps[tap], port.reference.taps[tap]).row() for tap in queries}
        report[SECTIONS[variant]] = {tap.replace("det.query_heatmap", "query_heatmap"): x for tap, x in checks.items()}

    terminal.show(*_worst_taps(report["taps"]))
    for path in filter(None, (run.folder / "bringup.json", p.json)):
        files.write_atomic(path, json.dumps(record.plain(report), indent=1) + "\n")
    return report


def _figures(port: Taps) -> dict[str, Any]:
    """What was not measured is None."""
    setup, truth = port.reference.setup, port.reference.taps
    figures: dict[str, Any] = {"counts": setup.frame.counts, "caps": setup.capacities}
    figures |= {"capture_s": port.capture_s, "replay_taps_s": port.replay_taps_s}
    figures |= dict.fromkeys(("seg_label_agreement", "seg_prob_max_abs", "seg_entropy_max_abs"))
    if "pred_probs" in port.usable:
        both = [taps["pred_probs"].astype(np.float64) for taps in (port.usable, truth)]
        entropy = [entr(p.clip(0)).sum(axis=1) / math.log(p.shape[1]) for p in both]
        figures["seg_label_agreement"] = float(np.mean(both[0].argmax(axis=1) == both[1].argmax(axis=1)))
        figures["seg_prob_max_abs"] = float(np.abs(both[0].max(axis=1) - both[1].max(axis=1)).max())
        figures["seg_entropy_max_abs"] = float(np.abs(entropy[0] - entropy[1]).max())
    if port.differ_from_eager is not None:
        figures["replay_vs_eager_seg_equal"] = not port.differ_from_eager
    if setup.det:
        top = port.usable.get(TOP_K)
        figures["det_topk_shared"] = None if top is None else len(np.intersect1d(top, truth[TOP_K]))
    return figures


def _worst_taps(taps: dict[str, dict[str, Any]]) -> list[str]:
    pccs = {tap: metrics["pcc"] for tap, metrics in taps.items() if metrics["pcc"] is not None}
    lowest = sorted(pccs, key=pccs.__getitem__)[:8]
    return [f"taps with the lowest PCC, of {len(pccs)}:", *(f"  {tap:<28} pcc {pccs[tap]:.6f}" for tap in lowest)]
