description: Tenstorrent's 4-bit block float for the DiT's matrices.
block_matrices: bfp4_b
others: bf16
tolerance: 0.3
