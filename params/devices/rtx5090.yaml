name: NVIDIA GeForce RTX 5090
kind: cuda
matches: RTX 5090
gbs: 1792
memory_gb: 32
on_chip_mb: 160
tflops: {float32: 104.8, tf32: 104.8, bf16: 209.5, fp16: 419, fp8_e4m3: 838, int8: 838, nvfp4: 1676}
source:
  gbs: NVIDIA's RTX Blackwell architecture white paper
  memory_gb: NVIDIA's RTX Blackwell architecture white paper
  on_chip_mb: 'NVIDIA''s RTX Blackwell architecture white paper: 96 MiB of L2, and 170 multiprocessors with 384 KiB of L1 and registers'
  tflops: NVIDIA's RTX Blackwell GPU architecture white paper, without sparsity; fp16 and fp8 with sums in fp16, which are twice as fast as sums in float32
