"""A transformer block and a small CNN, each with a ttnn port in the style of tt-metal's own models."""

import torch
import ttnn
from torch import nn

WIDTH, HEADS, TOKENS = 64, 2, 32
SIDE = 8


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        return self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH)
        self.attn = Attention()
        self.norm2 = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


def block():
    torch.manual_seed(0)
    model = Block().eval()
    nn.init.normal_(model.attn.qkv.weight, std=0.15)  # so that attention is not uniform
    return model, torch.randn(1, TOKENS, WIDTH)


def tiles(x, device, dtype=ttnn.bfloat16, **options):
    return ttnn.from_torch(x.detach(), dtype=dtype, layout=ttnn.TILE_LAYOUT, device=device, **options)


class TtLinear:
    def __init__(self, linear, device, dtype=ttnn.bfloat8_b, fidelity=ttnn.MathFidelity.LoFi):
        self.weight = tiles(linear.weight.T, device, dtype)
        self.bias = tiles(linear.bias[None], device)
        self.config = ttnn.WormholeComputeKernelConfig(math_fidelity=fidelity)

    def __call__(self, x):
        return ttnn.linear(x, self.weight, bias=self.bias, compute_kernel_config=self.config, dtype=ttnn.bfloat16)


class TtNorm:
    def __init__(self, norm, device):
        self.weight = tiles(norm.weight[None], device)
        self.bias = tiles(norm.bias[None], device)

    def __call__(self, x):
        return ttnn.layer_norm(x, weight=self.weight, bias=self.bias, epsilon=1e-5)


class TtAttention:
    def __init__(self, attention, device):
        self.qkv = TtLinear(attention.qkv, device)
        self.out = TtLinear(attention.out, device)
        self.scale = (WIDTH // HEADS) ** -0.5

    def forward(self, x):
        fused = self.qkv(x)
        ttnn.deallocate(x)
        q, k, v = ttnn.transformer.split_query_key_value_and_split_heads(fused, num_heads=HEADS)
        ttnn.deallocate(fused)
        scores = ttnn.softmax(ttnn.matmul(q, k) * self.scale, dim=-1)
        return self.out(ttnn.transformer.concatenate_heads(ttnn.matmul(scores, v)))


class TtMlp:
    def __init__(self, mlp, device):
        self.up = TtLinear(mlp[0], device)
        self.down = TtLinear(mlp[2], device)
        self.act = ttnn.gelu

    def __call__(self, x):
        return self.down(self.act(self.up(x)))


class TtBlock(nn.Module):
    def __init__(self, model, device):
        super().__init__()
        self.norm1 = TtNorm(model.norm1, device)
        self.attn = TtAttention(model.attn, device)
        self.norm2 = TtNorm(model.norm2, device)
        self.mlp = TtMlp(model.mlp, device)

    def forward(self, x):
        hidden = x + self.attn.forward(self.norm1(x))
        ttnn.deallocate(x)
        return hidden + self.mlp(self.norm2(hidden))


BLOCK_NAMES = {"mlp.up": "mlp.0", "mlp.down": "mlp.2"}


def as_functions(model, device, fault=None):
    """The block again, with no name of the model's. Its first matmul is at LoFi, and the others at HiFi4."""
    w = {name: x.detach() for name, x in model.state_dict().items()}
    w["attn.out.weight"] = w["attn.out.weight"].T if fault == "transposed" else w["attn.out.weight"]
    w["mlp.2.weight"] = w["mlp.2.weight"] * (0.95 if fault == "gain" else 1)
    held = [tiles(x.T.contiguous() if x.ndim > 1 else x[None], device) for x in w.values()]
    scale = 1 / (WIDTH // HEADS) if fault == "scale" else (WIDTH // HEADS) ** -0.5

    def dense(x, i, fidelity=ttnn.MathFidelity.HiFi4):
        config = ttnn.WormholeComputeKernelConfig(math_fidelity=fidelity)
        return ttnn.linear(x, held[i], bias=held[i + 1], compute_kernel_config=config)

    def port(x):
        fused = dense(ttnn.layer_norm(x, weight=held[0], bias=held[1], epsilon=1e-5), 2, ttnn.MathFidelity.LoFi)
        q, k, v = ttnn.transformer.split_query_key_value_and_split_heads(fused, num_heads=HEADS)
        mixed = ttnn.matmul(ttnn.softmax(ttnn.matmul(q, k) * scale, dim=-1), v)
        x = x + dense(ttnn.transformer.concatenate_heads(mixed), 4)
        hidden = dense(ttnn.layer_norm(x, weight=held[6], bias=held[7], epsilon=1e-5), 8)
        return x + dense(ttnn.silu(hidden) if fault == "activation" else ttnn.gelu(hidden), 10)

    return port


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList([nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 16, 3, padding=1)])

    def forward(self, x):
        return self.convs[1](self.convs[0](x).relu())


def cnn():
    torch.manual_seed(0)
    return Cnn().eval(), torch.randn(1, 3, SIDE, SIDE)


class TtConv:
    def __init__(self, conv, device):
        self.device = device
        self.channels = {"in_channels": conv.in_channels, "out_channels": conv.out_channels}
        self.weight = ttnn.from_torch(conv.weight.detach(), dtype=ttnn.bfloat16)
        self.bias = ttnn.from_torch(conv.bias.detach().reshape(1, 1, 1, -1), dtype=ttnn.bfloat16)

    def __call__(self, x):
        y, size, (self.weight, self.bias) = ttnn.conv2d(
            input_tensor=x,
            weight_tensor=self.weight,
            bias_tensor=self.bias,
            device=self.device,
            **self.channels,
            batch_size=1,
            input_height=SIDE,
            input_width=SIDE,
            kernel_size=(3, 3),
            stride=(1, 1),
            padding=(1, 1),
            conv_config=ttnn.Conv2dConfig(deallocate_activation=True),
            compute_config=ttnn.WormholeComputeKernelConfig(math_fidelity=ttnn.MathFidelity.HiFi2),
            return_output_dim=True,
            return_weights_and_bias=True,
        )
        return y, size


class TtCnn:
    def __init__(self, model, device):
        self.device = device
        self.convs = [TtConv(conv, device) for conv in model.convs]

    def __call__(self, x):
        x, _ = self.convs[0](x)
        x, _ = self.convs[1](ttnn.relu(x))
        return x

    def preprocess(self, image):
        rows = image.permute(0, 2, 3, 1).reshape(1, 1, SIDE * SIDE, -1)
        return ttnn.from_torch(rows, dtype=ttnn.bfloat16, layout=ttnn.ROW_MAJOR_LAYOUT, device=self.device)

    def postprocess(self, y):
        return ttnn.to_torch(y).reshape(1, SIDE, SIDE, -1).permute(0, 3, 1, 2)
