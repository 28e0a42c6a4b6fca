"""What is asked of a port, and what a port is."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Protocol

from workbench import hardware, parameters, ports, roofline
from workbench.errors import WorkbenchError, nearest
from workbench.models.gr00t import checkpoint, config, sample
from workbench.models.gr00t.weights import Weights
from workbench.ops import Plan
from workbench.run import Run
from workbench.session import Session
from workbench.studies import tt_ops_csv
from workbench.studies.denoise.params import Params, Policy, read_policy
from workbench.trace import Trace


@dataclasses.dataclass(frozen=True)
class Job:
    params: Params
    config: config.Config
    weights: Weights  # float32, [in, out], made on first use
    sample: sample.Sample
    target: roofline.Card
    policy: Policy
    tiled: bool  # plan for Tenstorrent's tiles

    @property
    def true_size(self) -> bool:
        full = config.FULL[self.config.version]
        return (self.config.width, self.config.ff) == (full.width, full.ff)

    @property
    def title(self) -> str:
        return f"GR00T {self.config.title}" + ("" if self.true_size else " at a reduced size")


class Port(Protocol):
    """An implementation of the denoise. Its factory takes a `Job`, and must not touch a device.

    It may also have `tables()`, `actions()`, `costs(stage)` and `open_session()`: see docs/denoise.md.
    """

    def upload_plan(self) -> Plan:
        """The weights that the denoise streams. One with step<k> in its name is read once; any other, on every step."""

    def stages(self, session: Session) -> Mapping[str, Trace]:
        """Upload and capture. The stages are in running order; the one named denoise, or else the last, is timed."""


def load_port(job: Job) -> Port:
    from workbench.studies.denoise.builtin import BuiltinPort

    port = (ports.load(job.params.port) if job.params.port else BuiltinPort)(job)
    if missing := [name for name in ("upload_plan", "stages") if not hasattr(port, name)]:
        raise WorkbenchError(f"the port {job.params.port} has no {' or '.join(missing)} method")
    return port


def prepare(run: Run[Params]) -> Job:
    """Check every input, before a device is opened or a weight is read. The job is planned for the target."""
    p = run.params
    if p.port and (p.ladder or p.kernels != "plain"):
        raise WorkbenchError("ladder and kernels are for the built-in model: leave them out with a port")
    if p.ops_csv:
        tt_ops_csv.replays(p.ops_csv, roofline.card(p.target))
    target, policy, source = roofline.card(p.target), read_policy(p.policy), _source(run)
    c, layouts = source.config, sample.LAYOUTS[source.config.version]
    layout = _choose("layout", p.layout or next(iter(layouts)), layouts)
    if p.sample.lower() == "canonical":
        observed = sample.synthetic(c, layout, p.noise_seed)
    elif parameters.find(p.sample).is_file():
        observed = sample.read(parameters.find(p.sample), c)
    else:
        raise WorkbenchError(f"sample={p.sample} is neither an .npz file that exists nor canonical")

    if p.embodiment:
        names = source.embodiments
        slot = int(p.embodiment) if p.embodiment.isdecimal() else names[_choose("embodiment", p.embodiment, names)]
    else:
        slot = next(iter(source.embodiments.values())) % c.slots if observed.slot is None else observed.slot
    if observed.slot not in (None, slot):
        raise WorkbenchError(
            f"embodiment={p.embodiment} is slot {slot}, but {p.sample} has embodiment_id {observed.slot}"
        )
    if not 0 <= slot < c.slots:
        raise WorkbenchError(f"embodiment slot {slot} does not exist: this model has slots 0 to {c.slots - 1}")

    run.record["params"] |= {"version": c.version, "layout": layout, "embodiment": p.embodiment or str(slot)}
    run.save()
    if lacking := policy.dtypes - set(target.ceilings().tflops):
        run.warn(f"{target.name} has no {' or '.join(sorted(lacking))}: only those bytes are counted for it")
    job = Job(p, c, Weights(source, slot, p.cache_root), observed, target, policy, target.kind == "tt")
    if not p.dry_run and not p.port:
        # Float32 on the host, and beside it one emulated or native copy; the ladder holds another.
        values = sum(math.prod(recipe.shape) for recipe in job.weights.recipes.values())
        hardware.require_memory((9 if p.ladder else 7) * values, job.title)
    return job


def _source(run: Run[Params]) -> checkpoint.Source:
    p = run.params
    if p.checkpoint is None:
        version = p.version or "n16"
        return checkpoint.Synthetic(config.FULL[version] if p.size == "full" else config.tiny(version))
    found = checkpoint.Checkpoint(p.checkpoint)
    run.use_checkpoint(found.folder, found.parts)
    if p.version not in (None, found.config.version):
        run.warn(f"version={p.version} was set aside: the checkpoint is {found.config.version}")
    return found


def _choose(name: str, value: str, choices: Mapping[str, object]) -> str:
    try:
        return parameters.match(value, choices)
    except WorkbenchError:
        raise WorkbenchError(f"bad parameter: {name}={value!r}: {nearest(value, choices)}") from None
