description: Everything in bf16, as NVIDIA's policy runs it.
block_matrices: bf16
others: bf16
tolerance: 0.05
