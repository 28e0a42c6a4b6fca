"""Time wb.check_port on a rewrite of a language model, against a fresh process that loads the model and runs it twice.

    python benchmarks/check_cost.py [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--tokens 128]
    python benchmarks/check_cost.py --depths 4 40

The port is plain torch functions in bf16, with fused weights and no names. Each figure of the first form is of a whole
process, with its imports; it downloads the model from the hub. The second times the check alone, on a small network.
"""

import argparse
import functools
import os
import subprocess
import sys
import time
from typing import Any

import torch
import transformers


def rewrite(net: Any, ids: torch.Tensor) -> tuple[Any, Any]:
    from zoo.rewrites import in_torch, pairs

    pair = pairs.decoder(net, functools.partial(in_torch.functions, pairs.look_up), ids, act="silu")
    return pair.model, pair.port(torch.bfloat16)


@torch.no_grad()
def work(name: str, tokens: int, check: bool) -> None:
    net = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    net.config.use_cache = False
    text = "The robot picks up the red cube, and puts it into the bowl on the left of the table. " * tokens
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(text, truncation=True, max_length=tokens, return_tensors="pt").input_ids
    if check:
        import workbench as wb

        print(wb.check_port(*rewrite(net, ids), ids))
        return
    for _ in range(2):
        net(ids)


def cost(*flags: str) -> tuple[float, float, float]:
    """Return a process's wall time and CPU time in seconds, and its peak memory in GB."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, __file__, *sys.argv[1:], *flags])
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit("the measured process failed")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def seconds_at(depth: int) -> float:
    from zoo.rewrites import pairs

    import workbench as wb

    config = transformers.LlamaConfig(**pairs.SIZES, vocab_size=200, num_hidden_layers=depth, use_cache=False)
    ids = pairs.tokens()
    model, port = rewrite(pairs.seeded(transformers.LlamaModel(config)), ids)
    start = time.process_time()
    print(wb.check_port(model, port, ids).sentence())
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--depths", type=int, nargs=2, help="in blocks")
    parser.add_argument("--only", choices=["plain", "check"], help="do that work in this process")
    args = parser.parse_args()
    if args.depths:
        torch.manual_seed(0)
        _, shallow, deep = map(seconds_at, [1, *args.depths])  # the first pays for the imports
        print(f"CPU time, s: {deep:.2f} against {shallow:.2f}, {deep / shallow:.1f} times")
    elif args.only:
        work(args.model, args.tokens, args.only == "check")
    else:
        costs = zip(cost("--only", "plain"), cost("--only", "check"), strict=True)
        for label, (base, own) in zip(("wall time, s", "CPU time, s", "peak memory, GB"), costs, strict=True):
            print(f"{label}: {own:.2f} against {base:.2f}, {own / base:.2f} times")


if __name__ == "__main__":
    main()
