name: NVIDIA T4
kind: cuda
matches: T4
gbs: 320
memory_gb: 16
on_chip_mb: 18
tflops: {float32: 8.1, fp16: 65, int8: 130}
source:
  gbs: NVIDIA's T4 product page
  memory_gb: NVIDIA's T4 product page
  on_chip_mb: 'NVIDIA''s Turing architecture white paper: 4 MiB of L2, and 40 multiprocessors with 352 KiB of L1 and registers'
  tflops: NVIDIA's T4 product page and Turing architecture white paper; it has no bf16 units
