# Program configs of the denoise on 110 cores, by rule of thumb. No card has timed them, so each `us` is null.
# docs/devices.md explains the fields, and how tune=true fills them in.
matmuls:
  - {m: 64, k: 1536, n: 2048, dtype: bf16, per_core_n: 1, in0_block_w: 8, out_subblock: [2, 1], us: null}
  - {m: 64, k: 1536, n: 2048, dtype: bfp8_b, per_core_n: 1, in0_block_w: 8, out_subblock: [2, 1], us: null}
  - {m: 64, k: 1536, n: 2048, dtype: bfp4_b, per_core_n: 1, in0_block_w: 8, out_subblock: [2, 1], us: null}
  - {m: 64, k: 2048, n: 1536, dtype: bf16, per_core_n: 1, in0_block_w: 8, out_subblock: [2, 1], us: null}
  - {m: 64, k: 2048, n: 1536, dtype: bfp8_b, per_core_n: 1, in0_block_w: 8, out_subblock: [2, 1], us: null}
  - {m: 64, k: 2048, n: 1536, dtype: bfp4_b, per_core_n: 1, in0_block_w: 8, out_subblock: [2, 1], us: null}
  - {m: 64, k: 1536, n: 6144, dtype: bf16, per_core_n: 2, in0_block_w: 8, out_subblock: [2, 2], us: null}
  - {m: 64, k: 1536, n: 6144, dtype: bfp8_b, per_core_n: 2, in0_block_w: 8, out_subblock: [2, 2], us: null}
  - {m: 64, k: 1536, n: 6144, dtype: bfp4_b, per_core_n: 2, in0_block_w: 8, out_subblock: [2, 2], us: null}
  - {m: 64, k: 6144, n: 1536, dtype: bf16, per_core_n: 1, in0_block_w: 8, out_subblock: [2, 1], us: null}
  - {m: 64, k: 6144, n: 1536, dtype: bfp8_b, per_core_n: 1, in0_block_w: 8, out_subblock: [2, 1], us: null}
  - {m: 64, k: 6144, n: 1536, dtype: bfp4_b, per_core_n: 1, in0_block_w: 8, out_subblock: [2, 1], us: null}
  - {m: 64, k: 32, n: 1536, dtype: bf16, per_core_n: 1, in0_block_w: 1, out_subblock: [2, 1], us: null}
  - {m: 64, k: 128, n: 1536, dtype: bf16, per_core_n: 1, in0_block_w: 4, out_subblock: [2, 1], us: null}
  - {m: 64, k: 160, n: 1536, dtype: bf16, per_core_n: 1, in0_block_w: 1, out_subblock: [2, 1], us: null}
  - {m: 64, k: 1536, n: 1536, dtype: bf16, per_core_n: 1, in0_block_w: 8, out_subblock: [2, 1], us: null}
  - {m: 64, k: 1536, n: 1024, dtype: bf16, per_core_n: 1, in0_block_w: 8, out_subblock: [2, 1], us: null}
  - {m: 64, k: 1024, n: 1024, dtype: bf16, per_core_n: 1, in0_block_w: 8, out_subblock: [2, 1], us: null}
  - {m: 64, k: 1024, n: 32, dtype: bf16, per_core_n: 1, in0_block_w: 8, out_subblock: [2, 1], us: null}
  - {m: 64, k: 1024, n: 128, dtype: bf16, per_core_n: 1, in0_block_w: 8, out_subblock: [2, 1], us: null}
  - {m: 64, k: 1024, n: 160, dtype: bf16, per_core_n: 1, in0_block_w: 8, out_subblock: [2, 1], us: null}
sdpa:
  - {cls: dit_cross_all_n15, sq: 64, sk: 288, d: 64, chunks: [32, 96], us: null}
  - {cls: dit_cross_all_n15, sq: 64, sk: 320, d: 64, chunks: [32, 64], us: null}
  - {cls: dit_cross_image_n16, sq: 64, sk: 96, d: 64, chunks: [32, 96], us: null}
  - {cls: dit_cross_image_n16, sq: 64, sk: 256, d: 64, chunks: [32, 128], us: null}
  - {cls: dit_cross_image_n17, sq: 64, sk: 64, d: 64, chunks: [32, 64], us: null}
  - {cls: dit_cross_image_n17, sq: 64, sk: 256, d: 64, chunks: [32, 128], us: null}
  - {cls: dit_cross_text, sq: 64, sk: 32, d: 64, chunks: [32, 32], us: null}
  - {cls: dit_cross_text, sq: 64, sk: 64, d: 64, chunks: [32, 64], us: null}
  - {cls: dit_cross_text, sq: 64, sk: 96, d: 64, chunks: [32, 96], us: null}
  - {cls: dit_cross_text, sq: 64, sk: 128, d: 64, chunks: [32, 128], us: null}
  - {cls: dit_cross_text, sq: 64, sk: 160, d: 64, chunks: [32, 32], us: null}
  - {cls: dit_cross_text, sq: 64, sk: 192, d: 64, chunks: [32, 96], us: null}
  - {cls: dit_self, sq: 64, sk: 64, d: 64, chunks: [32, 64], us: null}
