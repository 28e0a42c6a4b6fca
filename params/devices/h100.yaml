name: NVIDIA H100 SXM
kind: cuda
matches: H100 80GB HBM3 # the PCIe and NVL cards have lower peaks
gbs: 3350
memory_gb: 80
on_chip_mb: 116
tflops: {float32: 67, tf32: 494.5, bf16: 989.5, fp16: 989.5, fp8_e4m3: 1979, int8: 1979}
source:
  gbs: NVIDIA's H100 data sheet
  memory_gb: NVIDIA's H100 data sheet
  on_chip_mb: 'NVIDIA''s H100 architecture white paper: 50 MiB of L2, and 132 multiprocessors with 512 KiB of L1 and registers'
  tflops: NVIDIA's H100 data sheet, without sparsity
