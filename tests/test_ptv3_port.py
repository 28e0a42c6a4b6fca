"""A user's port, outside the package: PTv3's encoder in plain torch, in bf16, with its own names."""

import pytest
import torch
from support import run_cells
from torch.nn import functional


class MyPort:
    dtype = "bf16"

    def __init__(self, setup):
        self.format = torch.float32 if setup.dtype == "float32" else torch.bfloat16
        self.w = {name: torch.tensor(x).to(self.format) for name, x in setup.weights.items()}
        self.window = setup.config.window

    def linear(self, x, name):
        return functional.linear(x, self.w[f"{name}.weight"].flatten(1), self.w[f"{name}.bias"])

    def layer_norm(self, x, name):
        return functional.layer_norm(x, x.shape[-1:], self.w[f"{name}.weight"], self.w[f"{name}.bias"])

    def batch_norm_gelu(self, x, name):
        parts = (self.w[f"{name}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return functional.gelu(functional.batch_norm(x, *parts, eps=1e-3))

    def block(self, x, name, neighbours, order, inverse):
        near = self.linear(functional.pad(x, (0, 0, 0, 1))[neighbours].flatten(1), f"{name}.cpe.0")
        x = x + self.layer_norm(self.linear(near, f"{name}.cpe.1"), f"{name}.cpe.2")
        qkv = self.linear(self.layer_norm(x, f"{name}.norm1.0"), f"{name}.attn.qkv")[order]
        q, k, v = qkv.reshape(-1, self.window, 3, x.shape[1] // 16, 16).permute(2, 0, 3, 1, 4)
        mixed = ((q @ k.mT / 4).softmax(-1) @ v).transpose(1, 2).reshape(x.shape)[inverse]
        x = x + self.linear(mixed, f"{name}.attn.proj")
        hidden = functional.gelu(self.linear(self.layer_norm(x, f"{name}.norm2.0"), f"{name}.mlp.0.fc1"))
        return x + self.linear(hidden, f"{name}.mlp.0.fc2")

    def replay(self, variant, inputs):
        t = {name: torch.tensor(x) for name, x in inputs.items()}
        stem = "encoder.embedding.stem"
        x = self.batch_norm_gelu(self.linear(t["feat"].to(self.format), f"{stem}.0"), f"{stem}.1")
        taps = {"stem": x}
        for s in range(5):
            stage = f"encoder.enc.enc{s}"
            if s:
                x = self.linear(x, f"{stage}.down.proj")[t[f"siblings_{s - 1}"]].amax(1)
                x = taps[f"{stage}.down"] = self.batch_norm_gelu(x, f"{stage}.down.norm.0")
            for i in range(2):
                tables = t[f"neighbours_{s}"], t[f"order_{s}_{i}"], t[f"inverse_{s}_{i}"]
                x = taps[f"{stage}.block{i}"] = self.block(x, f"{stage}.block{i}", *tables)
        return taps


class NoFill(MyPort):
    """Fills level 2's last window with row 0, where the export repeats the last row."""

    def replay(self, variant, inputs):
        order = inputs["order_2_0"].copy()
        order[order.argmax() + 1 :] = 0
        return super().replay(variant, inputs | {"order_2_0": order})


def run(tmp_path, factory):
    (tmp_path / "names.yaml").write_text("stem: encoder.embedding\n")
    options = {"size": "tiny", "crop": 5, "device": "cpu", "threads": 1, "tap_names": tmp_path / "names.yaml"}
    return run_cells("ptv3_taps", tmp_path, port=f"{__file__}:{factory}", **options)


@pytest.mark.slow
def test_a_sound_port_passes_under_its_own_name(tmp_path):
    result = run(tmp_path, "MyPort")
    assert result.code == 0, result.stderr
    record = result.record
    assert "test_ptv3_port.py:MyPort" in record["implementation"]
    assert record["summary"]["first_bad_tap"] is None
    assert [row["status"] for row in record["rows"]] == ["ok"] * 15 + ["skipped"] * 7


@pytest.mark.parametrize("dtype", ["float32", "bf16"])
@pytest.mark.slow
def test_other_arithmetic_is_sound_at_true_size(tmp_path, dtype):
    options = {"crop": 4, "device": "cpu", "threads": 1, "dtype": dtype, "port": "test_ptv3_port:MyPort"}
    rows = run_cells("ptv3_taps", tmp_path, rank=False, **options).record["rows"]
    assert [row["status"] for row in rows[1:15]] == ["ok"] * 14


@pytest.mark.slow
def test_a_faulty_port_fails_the_run(tmp_path):
    result = run(tmp_path, "NoFill")
    assert "encoder.enc.enc2.block0 has the status wrong" in result.error
    assert (result.record["status"], result.record["summary"]["first_bad_tap"]) == ("failed", "encoder.enc.enc2.block0")
