"""Ports in tt-metal's style, through the calls, on a device that the test owns: the mock, or the simulator."""

import contextlib
import os
import types

import pytest
from support import in_subprocess, needs_ttnn, simulator

import workbench as wb
from workbench.core.policy import Policy

FAULTS = {None: None, "scale": "attn", "transposed": "attn.out", "activation": "mlp.1", "gain": "mlp.2"}


@pytest.fixture(autouse=True)
def ttnn_is_installed():
    needs_ttnn()


@contextlib.contextmanager
def own_device(mocked):
    from workbench.backends.ttnn import mock

    if mocked:
        os.environ.update(mock.environment("p150"))
        os.environ.pop("TT_METAL_SIMULATOR", None)
    from workbench.backends.ttnn.session import ttnn

    device = ttnn.open_device(device_id=0, l1_small_size=16384, trace_region_size=8 << 20)
    yield device
    ttnn.synchronize_device(device)  # it is still open
    ttnn.close_device(device)


def said(result):
    return " | ".join(result.warnings)


def on_the_host(ttnn, device):
    import torch

    return lambda x: ttnn.from_torch(torch.nn.functional.gelu(ttnn.to_torch(x)), layout=ttnn.TILE_LAYOUT, device=device)


@pytest.mark.slow
def test_the_mock_measures_both_ports_and_says_all_that_it_can_see():
    def use():
        with own_device(mocked=True) as device:
            import ttnn
            import ttnn_ports as ports

            with pytest.raises(wb.WorkbenchError, match="this mesh has 2 chips"):
                wb.open_session("tt-mock", mesh=types.SimpleNamespace(get_num_devices=lambda: 2))

            model, x = ports.block()
            port = ports.TtBlock(model, device)
            measured = wb.measure(port, x)
            assert measured.work.flops == wb.count(model, x).flops
            assert (measured.timing.median_ms, measured.row["dtype"]) == (None, "bfp8_b")
            assert "frees its input" in said(measured)

            check = wb.check_port(model, port, x, tap_names=ports.BLOCK_NAMES)
            assert (check.verdict, "no module" in said(check)) == ("not checked", False)
            assert "the reference has no module mlp.up, mlp.down, so" in said(wb.check_port(model, port, x))
            misspelt = wb.check_port(model, lambda x, tap: tap("atn", tap("norm1", port(x))), x)
            assert "as {'atn': 'attn'}" in said(misspelt)
            wide = wb.check_port(model, lambda x: ttnn.concat([port(x)] * 2, dim=-1), x)
            assert (wide.verdict, wide.reason) == (
                "wrong",
                "its shape is (1, 32, 128), and the reference's (1, 32, 64)",
            )
            ignored = wb.check_port(model, port, x, policy=Policy(others="bfp4_b"))
            assert "the policy asks for bfp4_b" in said(ignored)

            port.mlp.act = on_the_host(ttnn, device)
            for result in (wb.measure(port, x), wb.check_port(model, port, x)):
                assert "moves a tensor between the device and the host, so it ran eagerly" in said(result)

            model, image = ports.cnn()
            port = ports.TtCnn(model, device)
            layouts = {"to_device": port.preprocess, "from_device": port.postprocess}
            assert wb.measure(port, image, **layouts).work.flops == wb.count(model, image).flops
            check = wb.check_port(model, port, image, **layouts)
            assert (check.verdict, "eagerly" in said(check), "no module" in said(check)) == (
                "not checked",
                False,
                False,
            )

    in_subprocess(use)


@simulator
def test_a_lofi_transformer_block_is_right_and_its_faults_are_named_on_the_simulator():
    def use():
        with own_device(mocked=False) as device:
            import ttnn
            import ttnn_ports as ports

            model, x = ports.block()
            port = ports.TtBlock(model, device)

            def check(**options):
                result = wb.check_port(model, port, x, data=[], tap_names=ports.BLOCK_NAMES, **options)
                print(result.sentence(), result.layers.to_string(), said(result), sep="\n")
                return result

            check().assert_right()
            assert wb.measure(port, x).work.flops == wb.count(model, x).flops
            assert check(fidelity="HiFi4").verdict == "wrong"
            port.attn.scale *= 1.2
            assert check().first_bad == "attn"
            port.attn.scale /= 1.2
            port.mlp.down.bias = port.mlp.down.bias * 0
            assert check().first_bad == "mlp.2"
            port = ports.TtBlock(model, device)
            port.mlp.act = on_the_host(ttnn, device)
            check().assert_right()

    in_subprocess(use)


@simulator
def test_a_rewrite_in_plain_functions_is_placed_and_each_op_has_its_own_fidelity_on_the_simulator():
    def use():
        with own_device(mocked=False) as device:
            import ttnn_ports as ports

            model, x = ports.block()
            found = {
                fault: wb.check_port(model, ports.as_functions(model, device, fault), x, data=[]) for fault in FAULTS
            }
            print(*found.values(), sep="\n")
            assert found[None].verdict == "right"
            assert {fault: result.first_bad for fault, result in found.items()} == FAULTS

    in_subprocess(use)


@simulator
def test_a_cnn_is_right_and_its_fault_is_named_on_the_simulator():
    def use():
        with own_device(mocked=False) as device:
            import ttnn
            import ttnn_ports as ports

            model, image = ports.cnn()
            port = ports.TtCnn(model, device)
            layouts = {"to_device": port.preprocess, "from_device": port.postprocess}
            wb.check_port(model, port, image, **layouts).assert_right()
            assert wb.measure(port, image, **layouts).work.flops == wb.count(model, image).flops
            port = ports.TtCnn(model, device)
            port.convs[0].weight = ttnn.from_torch(model.convs[0].weight.detach().mT.clone(), dtype=ttnn.bfloat16)
            assert wb.check_port(model, port, image, **layouts).first_bad == "convs.0"

    in_subprocess(use)


def test_a_fidelity_is_emulated_without_a_device():
    import torch

    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 64, bias=False)), torch.randn(32, 64)
    errors = {at: wb.check_port(model, None, x, dtype="bfp8_b", fidelity=at) for at in ("lofi", "HiFi4")}
    assert all(errors.values())
    assert errors["lofi"].check.rel_l2 > 0.02 > 0.01 > errors["HiFi4"].check.rel_l2
    with pytest.raises(wb.WorkbenchError, match="fidelity is for a ttnn port"):
        wb.check_port(model, None, x, dtype="bf16", fidelity="LoFi", device="cpu")
    with pytest.raises(wb.WorkbenchError, match="for a port that is a function"):
        wb.measure(model, x, to_device=lambda x: x)
