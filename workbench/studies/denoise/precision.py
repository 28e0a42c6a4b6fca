"""What the device, and each policy by emulation, costs in accuracy against the float32 model."""

import dataclasses
from typing import Any

import numpy as np

from workbench import arrays, progress
from workbench.accuracy import check_close
from workbench.errors import require
from workbench.record import Row
from workbench.run import Run
from workbench.studies.denoise import streams
from workbench.studies.denoise.builtin import BuiltinPort
from workbench.studies.denoise.job import Job
from workbench.studies.denoise.measure import Bench
from workbench.studies.denoise.params import Params, Policy, policy_files, read_policy


def reference(run: Run[Params], bench: Bench) -> np.ndarray | None:
    """[steps, horizon, action_dim] in float32, or None where the device gives no values to compare with it."""
    if bench.session.device.mode == "mock" or not hasattr(bench.port, "actions"):
        return None
    job = bench.job
    path = _evaluate(job, job.policy.all_in("float32"), bench, emulated=False)
    if job.sample.expected_actions is not None:
        check = check_close(path[-1], job.sample.expected_actions)
        run.summary |= {"reference_max_abs": check.max_abs, "reference_matches": check.passed}
        if not check.passed:
            run.warn(f"the float32 model does not give the sample's expected_actions: {check.reason}")
    return path


def device_error(bench: Bench, expected: np.ndarray | None) -> Row:
    """The accuracy fields of the device's row. A port may give the last step alone."""
    if expected is None:
        return {}
    path = arrays.to_numpy(bench.port.actions())  # type: ignore[attr-defined]
    path = path[None] if path.ndim == 2 else path
    check = check_close(path[-1], expected[-1], bench.job.policy.tolerance)
    verdict = {"status": "ok"} if check.passed else {"status": "wrong", "reason": check.reason}
    return check.row() | verdict | (_by_step(path, expected) if path.shape == expected.shape else {})


def emulate_policies(job: Job, bench: Bench | None, expected: np.ndarray | None) -> list[Row]:
    """Every policy, with the bytes that it would stream on the target. They describe the built-in model alone."""
    if bench is None or expected is None or job.params.port:
        return []
    policies = {name: read_policy(name) for name in policy_files()} | {job.policy.name: job.policy}
    rows = []
    for policy in progress.track(policies.values(), "emulating policies"):
        planned = dataclasses.replace(job, policy=policy)
        streamed, path = streams.count(BuiltinPort(planned), planned), _evaluate(job, policy, bench, emulated=True)
        names = {
            "policy": policy.name,
            "dtype": streamed.dtype,
            "numerics": "emulated",
            "total_bytes": streamed.total_bytes,
        }
        rows.append(names | check_close(path[-1], expected[-1]).row() | _by_step(path, expected))
    return sorted(rows, key=lambda row: -row["total_bytes"])


def emulated_row(job: Job, policies: list[Row]) -> Row:
    """The row of the policy that was asked for. Emulation's time is not the format's, so it has none."""
    times = dict.fromkeys(("median_ms", "p90_ms", "min_ms", "floor_ms", "x_floor", "effective_gbs"))
    return next(row for row in policies if row["policy"] == job.policy.name) | times


def _evaluate(job: Job, policy: Policy, bench: Bench, emulated: bool) -> np.ndarray:
    torch_ops: Any = require("workbench.devices.torch_ops", "torch")
    port = BuiltinPort(dataclasses.replace(job, policy=policy, tiled=False))
    device = getattr(bench.session, "torch_device", "cpu")
    job.weights.load()
    if emulated:
        return port.run_eagerly(torch_ops.EmulatingOps(job.weights, port.plan, port.activations, device))
    return port.run_eagerly(torch_ops.TorchOps(job.weights, "float32", device))


def _by_step(path: np.ndarray, expected: np.ndarray) -> Row:
    return {f"rel_l2_step{k}": check_close(*pair).rel_l2 for k, pair in enumerate(zip(path, expected, strict=True))}
