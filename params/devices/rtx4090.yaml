name: NVIDIA GeForce RTX 4090
kind: cuda
matches: RTX 4090
gbs: 1008
memory_gb: 24
on_chip_mb: 120
tflops: {float32: 82.6, tf32: 82.6, bf16: 165.2, fp16: 330.3, fp8_e4m3: 660.6, int8: 660.6}
source:
  gbs: NVIDIA's Ada architecture white paper
  memory_gb: NVIDIA's Ada architecture white paper
  on_chip_mb: 'NVIDIA''s Ada architecture white paper: 72 MiB of L2, and 128 multiprocessors with 384 KiB of L1 and registers'
  tflops: NVIDIA's Ada GPU architecture white paper, without sparsity; fp16 and fp8 with sums in fp16, which are twice as fast as sums in float32
