"""Everything that a run needs, read and checked before any device is opened."""

import dataclasses
import importlib.util
from pathlib import Path

import numpy as np

from workbench.core import roofline
from workbench.core.errors import WorkbenchError
from workbench.core.host import hardware
from workbench.core.record import Row
from workbench.core.rows import make_row
from workbench.core.work import Work
from workbench.models.pi05 import costs, inputs
from workbench.models.pi05.checkpoint import Safetensors
from workbench.models.pi05.config import EXPERT, SIZES, Config, shapes
from workbench.models.pi05.layout import Layout
from workbench.models.pi05.orbax import Orbax
from workbench.models.pi05.weights import Synthetic, Weights
from workbench.profiles.tt import ops_csv
from workbench.runner.run import Run
from workbench.studies.pi05_views import floors
from workbench.studies.pi05_views.params import FLASH_RT, Params
from workbench.studies.pi05_views.port import Request

DEFAULT_TEXT = "pick up the red block and place it in the tray"
PLACEHOLDER_TOKENS = list(range(2, 15))  # as many as DEFAULT_TEXT should have


@dataclasses.dataclass
class Job:
    params: Params
    device: hardware.Device | None  # none in a dry run
    target: roofline.Ceilings
    size: str
    weights: dict[str, Weights]  # by framework
    tokens: list[int]
    prompt: str | None
    observations: dict[int, np.ndarray]  # by number of views: uint8 [n, views, h, w, 3]
    reference: inputs.Reference | None

    @property
    def config(self) -> Config:
        return self.weights["torch"].config

    @property
    def synthetic(self) -> bool:
        return isinstance(self.weights["torch"], Synthetic)

    @property
    def mode(self) -> str:
        return self.device.mode if self.device else "none"

    @property
    def slow(self) -> bool:
        """At true size on two CPU cores, an emulated cell takes half an hour."""
        return self.size == "full" and self.device is not None and self.device.kind == "cpu"

    @property
    def timeout_s(self) -> float:
        return self.params.timeout_s or (3 * 3600 if self.slow else 1800)

    @property
    def seeds(self) -> range:
        return range(self.params.seed + 1, self.params.seed + 1 + self.params.accuracy_samples)

    @property
    def title(self) -> str:
        return {"full": "Pi0.5", "checkpoint": "Pi0.5 at a checkpoint's size"}.get(
            self.size, f"Pi0.5 at a {self.size} size"
        )

    def work(self, precision: str, views: int) -> Work:
        return costs.work(self.layout(views), precision)

    def planned(self, frontend: str, num_views: int) -> Row:
        """Return the row of a dry run, with its floors on the target."""
        work = self.work(frontend.split("_")[1], num_views)
        fields = {"size": self.size, "p50_ms": None, **floors.stage_fields(work, self.target)}
        return make_row(work=work, ceilings=self.target, **fields)

    def layout(self, views: int) -> Layout:
        return Layout(self.weights["torch"], self.tokens, views)

    def request(self, frontend: str, views: int) -> Request:
        p = self.params
        framework, precision = frontend.split("_")
        return Request(
            framework=framework,
            precision=precision,
            num_views=views,
            device=self.device.spec if self.device else p.device,
            weights=self.weights[framework],
            checkpoint=p.jax_checkpoint if framework == "jax" else p.checkpoint,
            tokens=self.tokens,
            prompt=self.prompt,
            awq=p.awq,
            split_gate_up=p.split_gate_up,
            tensor_scale=p.tensor_scale,
            kernels=p.kernels,
        )

    def true_size(self) -> list[Row]:
        """Each view count and precision at true size on the target, whatever size this run has."""
        full = Synthetic(dataclasses.replace(SIZES["full"], horizon=self.config.horizon, steps=self.config.steps))
        return floors.table(full, self.tokens, self.params.views, ("bf16", "fp8", "fp4"), self.target)


def prepare(run: Run[Params]) -> Job:
    p = run.params
    target = roofline.card(p.target).ceilings()
    own_port = p.port not in (None, FLASH_RT)
    kinds: tuple[str, ...] = hardware.KINDS if own_port else ("cuda", "cpu")
    if p.port == FLASH_RT and not p.dry_run:
        _check_flash_rt(p)
        kinds = ("cuda",)
    device = None if p.dry_run else hardware.resolve(p.device, kinds)
    if device and p.port == FLASH_RT and device.index:
        raise WorkbenchError(f"FlashRT uses the first GPU: choose with CUDA_VISIBLE_DEVICES, not device={p.device}")
    if p.kernels != "plain" and p.port:
        raise WorkbenchError("kernels is for the built-in model: leave it out with a port")
    if p.ops_csv:
        ops_csv.read(p.ops_csv).require_card(roofline.card(p.target))
    size, weights = _weights(run, device)
    if size in SIZES:
        run.record["params"]["size"] = size  # auto means another model on each kind of device
    config = weights["torch"].config
    run.record["params"]["horizon"] = config.horizon
    if p.port == FLASH_RT and not p.dry_run and (config.horizon, config.steps) != (10, 10):
        raise WorkbenchError(f"port=flash_rt runs a horizon of 10 in 10 steps, not {config.horizon} in {config.steps}")
    reference = inputs.read_reference(p.reference, config) if p.reference else None
    for warning in reference.warnings if reference else ():
        run.warn(warning)
    tokens, text = _prompt(run, config, reference)
    observations = {
        n: inputs.read_observations(p.observations, n, config.image, p.calibration_samples)
        if p.observations
        else inputs.synthetic(p.calibration_samples, n, config.image, p.seed)
        for n in p.views
    }
    job = Job(p, device, target, size, weights, tokens, text, observations, reference)
    if device is None:
        run.use_device(roofline.card(p.target).device())
        return job
    if device.kind != "cuda":  # a GPU's free memory is known only in its worker
        needed = floors.memory_bytes(job.layout(p.views[-1]), "float32")
        hardware.require_memory(needed, f"the float32 reference at size={size}")
    _warn(run, job)
    job.device = run.claim(kinds)
    return job


def _check_flash_rt(p: Params) -> None:
    if not importlib.util.find_spec("flash_rt"):
        raise WorkbenchError("port=flash_rt needs the flash_rt package, with its kernels built from its repository")
    if not (p.checkpoint or p.jax_checkpoint):
        raise WorkbenchError("port=flash_rt loads real weights: give checkpoint or jax_checkpoint")


def _weights(run: Run[Params], device: hardware.Device | None) -> tuple[str, dict[str, Weights]]:
    """A checkpoint sets the dimensions. Where only one is given, it serves both frameworks."""
    p = run.params
    found: list[Safetensors | Orbax] = []
    if p.checkpoint:
        found.append(Safetensors(p.checkpoint, p.horizon))
    if p.jax_checkpoint and found:  # Orbax stores neither, so they are those of the other checkpoint
        found.append(Orbax(p.jax_checkpoint, found[0].config.horizon, found[0].config.steps))
    elif p.jax_checkpoint:
        found.append(Orbax(p.jax_checkpoint, p.horizon))
    if not found:
        size = p.size if p.size != "auto" else "reduced" if device and device.kind == "cpu" else "full"
        weights = Synthetic(dataclasses.replace(SIZES[size], horizon=p.horizon or SIZES[size].horizon), p.seed)
        return size, {"torch": weights, "jax": weights}
    if len(found) == 2:
        _check_same(*found)
    run.use_checkpoint(found[0].path, [part for source in found for part in source.parts])
    for source in found:
        for warning in source.warnings:
            run.warn(warning)
    config = found[0].config
    true_size = config == dataclasses.replace(SIZES["full"], horizon=config.horizon, steps=config.steps)
    size = "full" if true_size else "checkpoint"
    if p.size not in ("auto", size):
        run.warn(f"size={p.size} was not used: the dimensions are those of {found[0].path}", "parameter")
    return size, {"torch": found[0], "jax": found[-1]}


def _check_same(first: Safetensors | Orbax, second: Safetensors | Orbax) -> None:
    """One reference serves every frontend, so both checkpoints must hold one model."""
    ours, theirs, both = shapes(first.config), shapes(second.config), f"{first.path} and {second.path}"
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key):
            raise WorkbenchError(f"{both} are different models: {key} is {ours.get(key)} and {theirs.get(key)}")
    adapted = f"{EXPERT}layers.0.self_attn.q_proj.weight"  # where a LoRA fine-tune differs from its base
    for key in (adapted, "action_out_proj.weight", "action_in_proj.weight", "time_mlp_out.weight"):
        if not np.allclose(first.read(key), second.read(key), rtol=2**-7, atol=1e-6):  # one may be in bf16
            raise WorkbenchError(f"{both} are different models: the values of {key} differ")


def _prompt(run: Run[Params], config: Config, reference: inputs.Reference | None) -> tuple[list[int], str | None]:
    p = run.params
    prompt = p.prompt
    if prompt is None and reference:
        return reference.tokens, None
    if prompt is None and p.tokenizer:
        prompt = (p.observations and inputs.stored_prompt(p.observations)) or DEFAULT_TEXT
    if prompt is None:
        if p.checkpoint or p.jax_checkpoint:
            run.warn(
                "the prompt is 13 placeholder token ids: give prompt or tokenizer for one that the model knows",
                "parameter",
            )
        return [token % config.vocabulary for token in PLACEHOLDER_TOKENS], None
    tokens = _tokenize(prompt, p.tokenizer) if isinstance(prompt, str) else prompt
    if reference and tokens != reference.tokens:
        raise WorkbenchError(f"prompt differs from arg7_tokenized_prompt of {p.reference}: leave one of them out")
    return inputs.check_tokens(tokens, config, "prompt"), prompt if isinstance(prompt, str) else None


def _tokenize(text: str, tokenizer: Path | None) -> list[int]:
    if tokenizer is None:
        raise WorkbenchError("prompt is text, so it needs tokenizer (paligemma_tokenizer.model); or give token ids")
    return inputs.tokenize(text, tokenizer)


def _warn(run: Run[Params], job: Job) -> None:
    p = run.params
    if (count := min(map(len, job.observations.values()))) < p.calibration_samples:
        run.warn(
            f"{p.observations} gives {count} of the {p.calibration_samples} calibration samples asked for", "parameter"
        )
    if job.reference and len(job.reference.images) not in p.views:
        run.warn(f"{p.reference} is for {len(job.reference.images)} views, so only its prompt was used", "parameter")
    elif job.reference and p.port == FLASH_RT:
        run.warn(
            f"FlashRT cannot be given the noise of {p.reference}: the reference for its images was computed here",
            "parameter",
        )
    elif job.reference and job.synthetic:
        run.warn(f"{p.reference} is compared with synthetic weights: give the checkpoint that made it", "parameter")
