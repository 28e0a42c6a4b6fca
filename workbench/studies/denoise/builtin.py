"""The built-in port: the network of models/gr00t on torch or ttnn. It is the example to copy."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.backends.counting import CountingOps
from workbench.core import arrays
from workbench.core.host import hardware
from workbench.core.ops import Plan, TensorSpec
from workbench.core.session import Session
from workbench.core.trace import Trace
from workbench.core.work import OpCost, Work
from workbench.models.gr00t import network
from workbench.studies.denoise import tables
from workbench.studies.denoise.job import Job


class BuiltinPort:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.config = job.config
        self.plan = {
            name: TensorSpec(
                recipe.padded_shape() if job.tiled else recipe.shape,
                job.policy.dtype_of(name, recipe.shape),
                recipe.category,
                job.tiled,
            )
            for name, recipe in job.weights.recipes.items()
        }
        self.activations = "float32" if job.policy.others == "float32" and not job.tiled else "bf16"
        self.varying, self.fixed = network.host_inputs(job.config, job.sample, job.weights.query_base(), job.tiled)
        self.traces: dict[str, Trace] = {}

    def stage_work(self, stage: str = "denoise") -> Work:
        """A stage (context, denoise or single), from running the network on shapes."""
        ops = CountingOps(self.plan, self.activations)
        features, state, noise = (self.varying[name] for name in ("features", "state", "noise"))
        hoisted = network.context(ops, self.config, self.fixed, features, state)
        if stage == "single":
            return ops.work((features, state, noise), network.denoise(ops, self.config, self.fixed, hoisted, noise))
        context = ops.work((features, state), hoisted)
        if stage == "context":
            return context
        return ops.work((hoisted, noise), network.denoise(ops, self.config, self.fixed, hoisted, noise))

    def costs(self, stage: str = "denoise") -> list[OpCost]:
        return self.stage_work(stage).costs

    def upload_plan(self) -> Plan:
        return {name: self.plan[name] for cost in self.costs() for name in cost.weights}

    def tables(self) -> tables.Tables:
        return tables.read(self.job.params.tables or tables.path_for(self.job.params.target))

    def make_ops(self, session: Any) -> Any:
        weights = self.job.weights
        if session.device.mode != "mock":  # the mock keeps no values, so none are made for it
            weights.load()
        hardware.require_memory(sum(spec.nbytes for spec in self.plan.values()), self.job.title, session.free_bytes())
        if session.framework == "ttnn":
            from workbench.studies.denoise.tenstorrent import TableOps

            resolved = tables.resolve(self, self.job, self.costs(), strict=True)
            assert resolved
            return TableOps(session, weights, self.plan, resolved)
        from workbench.backends.torch.cpu_ops import CpuOps
        from workbench.backends.torch.ops import TorchOps

        tuned = session.device.kind == "cpu" and self.job.params.kernels == "plain"
        return (CpuOps if tuned else TorchOps)(weights, self.activations, session.torch_device, self.plan)

    def stages(self, session: Session) -> Mapping[str, Trace]:
        c = self.config
        ops = self.make_ops(session)
        block = None
        if self.job.params.kernels == "compiled":
            from workbench.studies.denoise.compiled import CompiledBlock

            block = CompiledBlock()
        fixed = {name: ops.upload(values) for name, values in self.fixed.items()}
        features, state, noise = (ops.upload(self.varying[name]) for name in ("features", "state", "noise"))

        def context(features: Any, state: Any) -> Any:
            return network.context(ops, c, fixed, features, state)

        def denoise(hoisted: Any, noise: Any) -> Any:
            return network.denoise(ops, c, fixed, hoisted, noise, block)

        if self.job.params.trace_layout == "single":
            self.traces = {"single": session.capture(lambda f, s, x: denoise(context(f, s), x), features, state, noise)}
        else:
            trace_a = session.capture(context, features, state)
            self.traces = {"context": trace_a, "denoise": session.capture(lambda x: denoise(trace_a.outputs, x), noise)}
        return self.traces

    def actions(self) -> np.ndarray:
        """[steps, horizon, action_dim] for the job's sample: x after each step."""
        *_, path = (trace.replay() for trace in self.traces.values())
        return network.actions(self.config, np.stack([arrays.to_numpy(x) for x in path]))

    def run_eagerly(self, ops: Any, steps: int | None = None) -> np.ndarray:
        """The same as `actions`, on any `Ops` and with no trace."""
        fixed, varying = ({name: ops.upload(x) for name, x in group.items()} for group in (self.fixed, self.varying))
        hoisted = network.context(ops, self.config, fixed, varying["features"], varying["state"])
        path = network.denoise(ops, self.config, fixed, hoisted, varying["noise"], steps=steps)
        return network.actions(self.config, np.stack([arrays.to_numpy(x) for x in path]))
