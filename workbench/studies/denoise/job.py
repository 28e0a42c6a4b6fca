"""What is asked of a port, read and checked before any device is opened."""

import dataclasses
import math
from collections.abc import Mapping

from workbench.core import display, roofline
from workbench.core.errors import WorkbenchError, nearest
from workbench.core.host import hardware, settings
from workbench.core.policy import Policy, policy_files, read_policy
from workbench.core.session import Session
from workbench.models.gr00t import checkpoint, config, sample
from workbench.models.gr00t.weights import Weights
from workbench.profiles.tt import ops_csv
from workbench.runner.run import Run
from workbench.studies.denoise.params import Params


@dataclasses.dataclass(frozen=True, repr=False)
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

    @property
    def shipped_shapes(self) -> bool:
        """Whether the shapes are ones that the shipped config tables are meant to cover."""
        p = self.params
        return self.true_size and p.checkpoint is None and p.sample.lower() == "canonical"

    @property
    def policies(self) -> dict[str, Policy]:
        """Those of params/policies/, and the job's own."""
        return {name: read_policy(name) for name in policy_files()} | {self.policy.name: self.policy}

    def under(self, policy: Policy) -> "Job":
        return dataclasses.replace(self, policy=policy)

    def on(self, session: Session) -> "Job":
        """Return the job for the attached device. One that lacks a format of the policy runs in its best one."""
        available = _native_formats(session)
        policy = self.policy
        if not policy.dtypes <= set(available):
            policy = policy.all_in(available[0])
        target = self.target
        if grid := session.device.facts.get("grid"):  # firmware and dispatch decide it, as well as the board
            target = target.model_copy(update={"grid": tuple(grid)})
        return dataclasses.replace(self, policy=policy, target=target, tiled=session.device.kind == "tt")

    def _repr_html_(self) -> str:
        c = self.config
        text = (
            f"{self.title}: {c.blocks} blocks of width {c.width}, {c.steps} steps, {c.rows} query rows, "
            f"embodiment slot {self.weights.slot}; {len(self.sample.features)} backbone tokens, "
            f"of which {self.sample.image_mask.sum()} are image."
        )
        return display.Note(text)._repr_html_()


def _native_formats(session: Session) -> list[str]:
    """What the device multiplies in, the best general format first."""
    if session.device.kind == "tt":
        return ["bf16", "bfp8_b", "bfp4_b", "float32"]
    if session.device.kind == "cuda":
        native = session.native_dtypes()
        return [dtype for dtype in ("bf16", "fp8_e4m3", "float32") if dtype in native]
    # Without bf16 instructions a CPU only imitates the format, slowly.
    ceilings = session.ceilings(("float32", "bf16"))
    assert ceilings
    return ["bf16", "float32"] if ceilings.tflops["bf16"] > 1.2 * ceilings.tflops["float32"] else ["float32"]


def prepare(run: Run[Params]) -> Job:
    """Check every input, before a device is opened or a weight is read. The job is planned for the target."""
    p = run.params
    if p.port and (p.ladder or p.kernels != "plain"):
        raise WorkbenchError("ladder and kernels are for the built-in model: leave them out with a port")
    target = roofline.card(p.target)
    if p.ops_csv:
        ops_csv.read(p.ops_csv).require_card(target)
    policy = read_policy(p.policy)
    source = _source(run)
    c = source.config
    layouts = sample.LAYOUTS[c.version]
    layout = _choose("layout", p.layout or next(iter(layouts)), layouts)
    if p.sample.lower() == "canonical":
        observed = sample.synthetic(c, layout, p.noise_seed)
    elif settings.find(p.sample).is_file():
        observed = sample.read(settings.find(p.sample), c)
    else:
        raise WorkbenchError(f"sample={p.sample} is neither an .npz file that exists nor canonical")

    embodiment = p.embodiment
    if embodiment is None and observed.slot is None and isinstance(source, checkpoint.Checkpoint):
        embodiment = source.tuned_for
    if embodiment:
        names = source.embodiments
        slot = int(embodiment) if embodiment.isdecimal() else names[_choose("embodiment", embodiment, names)]
    else:
        slot = next(iter(source.embodiments.values())) % c.slots if observed.slot is None else observed.slot
    if observed.slot not in (None, slot):
        raise WorkbenchError(
            f"embodiment={p.embodiment} is slot {slot}, but {p.sample} has embodiment_id {observed.slot}"
        )
    if not 0 <= slot < c.slots:
        raise WorkbenchError(f"embodiment slot {slot} does not exist: this model has slots 0 to {c.slots - 1}")

    run.record["params"] |= {"version": c.version, "layout": layout, "embodiment": embodiment or str(slot)}
    run.save()
    if not p.dry_run:  # a dry run's row says so itself
        for note in target.ceilings().substitutions(sorted(policy.dtypes)):
            run.warn(note, "loose_floor")
    job = Job(p, c, Weights(source, slot, p.cache_root), observed, target, policy, target.kind == "tt")
    for unused in policy.unused(job.weights):
        run.warn(unused, "parameter")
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
    for warning in found.warnings:
        run.warn(warning)
    if p.version not in (None, found.config.version):
        run.warn(f"version={p.version} was set aside: the checkpoint is {found.config.version}", "parameter")
    return found


def _choose(name: str, value: str, choices: Mapping[str, object]) -> str:
    try:
        return settings.match(value, choices)
    except WorkbenchError:
        raise WorkbenchError(f"bad parameter: {name}={value!r}: {nearest(value, choices)}") from None
