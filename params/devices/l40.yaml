name: NVIDIA L40
kind: cuda
matches: L40 # not the L40S, whose matrix units are twice as fast
gbs: 864
memory_gb: 48
on_chip_mb: 150
tflops: {float32: 90.5, tf32: 90.5, bf16: 181.05, fp16: 181.05, fp8_e4m3: 362, int8: 362}
source:
  gbs: NVIDIA's L40 data sheet
  memory_gb: NVIDIA's L40 data sheet
  on_chip_mb: 'NVIDIA''s Ada architecture white paper: 96 MiB of L2, and 142 multiprocessors with 384 KiB of L1 and registers'
  tflops: NVIDIA's L40 data sheet, without sparsity
