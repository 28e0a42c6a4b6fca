"""Does taking a profile's first advice make a pretrained model faster on this CPU?

    python benchmarks/first_advice.py

It downloads three models from Hugging Face. Each is timed in turns with its changed copy.
"""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn

import workbench as wb

TOKENS = torch.arange(1000, 1064)[None]
MODELS = {
    "distilbert/distilbert-base-uncased": TOKENS,
    "facebook/dinov2-small": torch.randn(1, 3, 224, 224),
    "microsoft/resnet-50": torch.randn(1, 3, 224, 224),
}


class LastState(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(name)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).last_hidden_state


def packed(model: nn.Module, x: torch.Tensor) -> nn.Module:
    with torch.no_grad():
        traced = torch.jit.trace(copy.deepcopy(model).to(memory_format=torch.channels_last), x)
        return torch.jit.optimize_for_inference(traced)


# By a word in the advice.
CHANGES: dict[str, Callable[[nn.Module, torch.Tensor], Any]] = {"optimize_for_inference": packed}


def main() -> None:
    warnings.simplefilter("ignore")
    with wb.open_session("cpu") as session:
        for name, x in MODELS.items():
            model = LastState(name).eval()
            first = wb.profile(model, x).advice.iloc[0]
            print(f"{name}: {first.issue}, {first.gain_ms:.1f} ms to gain")
            change = next((change for word, change in CHANGES.items() if word in first.change), None)
            if change is None:
                print(f"  not tried: {first.change}")
                continue
            before, after = (session.capture(version, x, verify=False) for version in (model, change(model, x)))
            error = wb.check_close(after.replay(), before.replay()).rel_l2
            print(f"  {wb.compare_traces(before, after, reps=20, budget_s=15)}; the output moved by {error:.2%}")


if __name__ == "__main__":
    main()
