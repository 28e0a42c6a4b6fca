"""The parts that run a model: each way of running it against float32 on the CPU, and each study's notebook."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from workbench.core import record
from workbench.core.check import Check, worst
from workbench.core.errors import WorkbenchError
from workbench.core.host import files
from workbench.core.host.hardware import Device
from workbench.core.session import open_session
from workbench.core.timing import require_sound
from workbench.runner.run import start_run
from workbench.tools.selftest.basics import require_formats, require_no_fallback

VERSIONS = ("n15", "n16", "n17")


def denoise_values(
    device: Device, runs: Path, policy: str, kernels: str = "plain", version: str | None = None
) -> Check | None:
    """Of every version, unless one is named."""
    from workbench.studies import denoise

    checks = {}
    for name in [version] if version else VERSIONS:
        with tempfile.TemporaryDirectory() as out:
            values = denoise.Params.defaults() | {"version": name, "policy": policy, "kernels": kernels, "size": "tiny"}
            run = start_run("denoise", denoise.Params, values | {"device": device.spec, "out": out})
            job = denoise.prepare(run)
            session = denoise.open_session(run, job, denoise.load_port(job))
            if policy == "fp8":
                require_formats(session, "fp8_e4m3")
            device_job = job.on(session)
            port = denoise.load_port(device_job)
            for trace in port.stages(session).values():
                require_sound(trace)
                require_no_fallback(trace.warnings)
            check = denoise.check(run, device_job, port, session).check
            run.close()
        if check is not None:
            checks[name] = check
    return worst(checks) if checks else None


def pi05_values(device: Device, runs: Path, frontend: str, kernels: str) -> Check:
    from workbench.models.pi05 import network, on_torch
    from workbench.models.pi05.quantized import Scheme
    from workbench.studies import pi05_views
    from workbench.studies.pi05_views.builtin import DTYPES, Builtin
    from workbench.studies.pi05_views.port import seeded_noise
    from workbench.studies.pi05_views.steps import calibrate, check_actions

    with tempfile.TemporaryDirectory() as out:
        values = pi05_views.Params.defaults() | {"size": "tiny", "views": "2", "kernels": kernels}
        job = pi05_views.prepare(
            start_run("pi05_views", pi05_views.Params, values | {"device": device.spec, "out": out})
        )
    request = job.request(frontend, 2)
    images = job.observations[2][0]
    noise = seeded_noise(0, (job.config.horizon, job.config.action_dim))

    if kernels != "plain":
        with open_session(device.spec, "torch") as session:
            require_formats(session, DTYPES[request.precision])
    port = Builtin(request)
    calibrate(job, port, request)
    actions = port.infer(images, noise)
    if port.trace:
        require_no_fallback([*port.trace.warnings, *port.facts.get("warnings", ())])

    with open_session("cpu", "torch") as host:
        exact = on_torch.make_ops(host, job.layout(2), Scheme("float32"))
        expected = network.infer(exact, job.config, host.upload(images), host.upload(noise))
    return check_actions([actions], [expected], request.precision)


def notebook(device: Device, runs: Path, study: str, params: Mapping[str, object]) -> Check | None:
    """The study as a user runs it, with its own checks. Its run folder is kept."""
    from workbench.runner.jupyter import engine

    engine.run_notebook(
        files.shipped("notebooks") / f"{study}.ipynb", {**params, "device": device.spec, "out": str(runs)}
    )
    (folder,) = (runs / study).iterdir()
    rows = record.load(folder)["rows"]
    if device.mode == "mock":
        return None
    checked = [row for row in rows if row["status"] == "ok" and row.get("rel_l2") is not None]
    if not checked:
        raise WorkbenchError(f"none of its {len(rows)} rows was compared with a reference")
    return Check(True)
