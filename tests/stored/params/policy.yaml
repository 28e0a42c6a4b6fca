description: Tenstorrent's block float for the DiT's matrices, and bf16 for all else.
block_matrices: bfp8_b
others: bf16
tolerance: 0.05
