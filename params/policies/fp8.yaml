description: For CUDA. The DiT's matrices and their inputs in E4M3, each with one scale.
block_matrices: fp8_e4m3
others: bf16
tolerance: 0.1
