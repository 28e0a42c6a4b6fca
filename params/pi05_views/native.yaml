# Every cell that an H100 or H200 can time.
frontends: [torch_bf16, torch_fp8, jax_bf16, jax_fp8]
target: h100
ablate: false
