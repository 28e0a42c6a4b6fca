description: found for GR00T N1.6 at a reduced size on Blackhole p150
others: bf16
overrides:
  enc.action.W1: bfp8_b
  enc.action.W2a: bfp8_b
  enc.action.W3: bfp8_b
  dit.block.0.Wq: bfp8_b
  dit.block.0.Wo: bfp8_b
  dit.block.0.ff1.W: bfp8_b
  dit.block.0.ff2.W: bfp8_b
  dit.block.1.Wqkv: bfp8_b
  dit.block.1.Wo: bfp8_b
  dit.block.1.ff1.W: bfp8_b
  dit.block.1.ff2.W: bfp8_b
  dit.block.2.Wq: bfp8_b
  dit.block.2.Wo: bfp8_b
  dit.block.2.ff1.W: bfp8_b
  dit.block.2.ff2.W: bfp8_b
  dit.block.3.Wqkv: bfp8_b
  dit.block.3.Wo: bfp8_b
  dit.block.3.ff1.W: bfp8_b
  dit.block.3.ff2.W: bfp8_b
  dit.proj_out_2.W: bfp8_b
  enc.decoder.W1: bfp8_b
  enc.decoder.W2: bfp8_b
tolerance: 0.1
