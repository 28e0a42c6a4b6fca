"""The GR00T goldens, as the files that a user would have."""

import json

import numpy as np
import safetensors.numpy
from support import GOLDENS


def write_checkpoint(folder, version, change=None):
    """A sharded checkpoint with a backbone, and a sample.npz beside it. `change` may edit the tensors and config."""
    golden = safetensors.numpy.load_file(GOLDENS / f"gr00t_{version}_tiny_golden.safetensors")
    tensors = {key: value for key, value in golden.items() if not key.startswith("io.")}
    tensors["backbone.model.embed_tokens.weight"] = np.zeros((4, 4), np.int8)
    head = {
        "action_horizon": 5,
        "num_inference_timesteps": 4,
        "diffusion_model_cfg": {"num_layers": 6, "num_attention_heads": 4, "attention_head_dim": 6},
    }
    if version != "n16":
        head["vl_self_attention_cfg"] = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 8}
    config = {"model_type": f"Gr00tN1d{version[2]}", **head}
    if version == "n15":
        config = {"model_type": "gr00t_n1_5", "hidden_size": 2048, "action_head_cfg": head}
    if change:
        change(tensors, config)

    folder.mkdir(parents=True)
    homes = {key: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, key in enumerate(tensors)}
    for shard in set(homes.values()):
        safetensors.numpy.save_file({key: tensors[key] for key in tensors if homes[key] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (folder / "config.json").write_text(json.dumps(config))
    np.savez(folder / "sample.npz", **{key[3:]: value for key, value in golden.items() if key.startswith("io.")})
    return folder
