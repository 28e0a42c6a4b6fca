"""Padding, dilation, batch and bias, against torch's own convolution."""

import numpy as np
import pydantic
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from support import in_subprocess, needs_ttnn

import workbench as wb
from workbench.runner.parameters import Live
from workbench.studies.conv_slices import shapes, sources, torch_builder
from workbench.studies.conv_slices.shapes import Shape

PATCHES = {"height": 224, "width": 224, "cin": 3, "cout": 768, "k": 16, "stride": 16, "padding": 0, "bias": True}
SIZE = st.integers(1, 3) | st.tuples(st.integers(1, 3), st.integers(1, 3))
SMALL = dict.fromkeys(("k", "stride", "dilation"), SIZE) | {"batch": st.integers(1, 3), "height": st.integers(7, 9)}
SMALL |= {"groups": st.integers(1, 2), "padding": st.tuples(*[st.integers(0, 4)] * 4), "bias": st.booleans()}


@given(st.fixed_dictionaries(SMALL), st.sampled_from([None, "height", "width"]), st.integers(2, 8))
def test_the_reference_and_every_slicing_are_torchs_convolution(fields, slicing, count):
    shape = Shape(width=8, cin=4, cout=6, **fields)
    assume(count <= min(shape.out_size))
    x, weight = shapes.data("a", shape)
    conv = torch.nn.Conv2d(4, 6, fields["k"], fields["stride"], 0, fields["dilation"], shape.groups, shape.bias)
    conv.weight.data = torch.from_numpy(weight)
    if shape.bias:
        conv.bias.data = torch.from_numpy(shape.bias_values())
    image = torch.from_numpy(x.reshape(shape.in_shape)).permute(0, 3, 1, 2)
    expected = conv(torch.nn.functional.pad(image, fields["padding"][2:] + fields["padding"][:2])).detach()
    rows = expected.permute(0, 2, 3, 1).reshape(-1, 6)
    np.testing.assert_allclose(shapes.reference(shape, x, weight), rows, atol=1e-5)
    torch.testing.assert_close(torch_builder.sliced(shape, conv.weight.data, slicing, count)(image), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["module", "onnx"])
def test_a_network_gives_its_shapes(form, tmp_path):
    nn = torch.nn
    twice = [nn.Conv2d(8, 8, (1, 7), padding=(0, 3), groups=2) for _ in range(2)]
    ends = nn.ConvTranspose2d(8, 4, 2), nn.Flatten(2), nn.Conv1d(4, 6, 5, dilation=2, bias=False)
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3, (2, 1)), *twice, *ends), torch.ones(1, 3, 17, 12)
    source = Live((model, x), "net")
    if form == "onnx":
        source = str(tmp_path / "net.onnx")
        torch.onnx.export(model, (x,), source, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "batch"}})
    left_out = []
    found = sources.read(source, left_out.append)
    assert {name: (shape.dims, shape.repeats) for name, shape in found.items()} == {
        "0": ("17x12x3 to 8, k3 s2x1 g1 p0, with bias", 1),
        "1": ("8x10x8 to 8, k1x7 s1 g2, with bias", 2),
        "5": ("1x99x4 to 6, k1x5 s1 g1 d1x2 p0", 1),
    }
    assert len(left_out) == 1


def test_a_vits_patches():
    shape = Shape(**PATCHES, batch=2)
    assert (shape.out_size, shape.flops) == ((14, 14), 2 * 2 * 196 * 768 * 768)
    assert shape.nbytes == 2 * (2 * 224 * 224 * 3 + 768 * 768 + 768) + 4 * 2 * 196 * 768
    assert shape.dims == "224x224x3 to 768, k16 s16 g1 p0, batch 2, with bias"
    assert shape.tiny().out_size == (1, 4)
    assert Shape(height=8, width=8, cin=4, cout=4, k=3).dims == "8x8x4 to 4, k3 s1 g1"  # as stored winners have it
    with pytest.raises(pydantic.ValidationError, match="spans 16 pixels"):
        Shape(**PATCHES | {"height": 8})


@pytest.mark.slow
def test_ttnn_builds_them_on_the_mock():
    needs_ttnn()

    def build():
        from types import SimpleNamespace

        from workbench.studies.conv_slices import ttnn_builder

        with wb.open_session("tt-mock") as session:
            builder = ttnn_builder.Builder(
                SimpleNamespace(fid="HiFi3", weights_dtype="bf16", output_dtype="float32"), session.device
            )
            for shape in (Shape(**PATCHES), Shape(height=16, width=32, cin=32, cout=32, k=3, dilation=2, batch=2)):
                trace = builder.capture(session, shape, "auto", *shapes.data("a", shape), 1)
                assert trace.replay().size == shape.out_rows * shape.cout
                trace.release()

    in_subprocess(build)
