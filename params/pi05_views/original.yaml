# The original script's table, on the built-in model.
frontends: [torch_fp4, torch_fp8, jax_fp4]
views: [1, 2, 3]
ablate: false
