# FlashRT on Thor. Set PI05_CKPT and PI05_JAX_CKPT, or pass checkpoint and jax_checkpoint.
port: flash_rt
frontends: [torch_fp4, torch_fp8, jax_fp4]
