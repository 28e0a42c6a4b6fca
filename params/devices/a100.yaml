name: NVIDIA A100 80GB SXM
kind: cuda
matches: A100-SXM4-80GB # the PCIe and 40 GB cards have less bandwidth
gbs: 2039
memory_gb: 80
on_chip_mb: 88
tflops: {float32: 19.5, tf32: 156, bf16: 312, fp16: 312, int8: 624}
source:
  gbs: NVIDIA's A100 data sheet
  memory_gb: NVIDIA's A100 data sheet
  on_chip_mb: 'NVIDIA''s A100 architecture white paper: 40 MiB of L2, and 108 multiprocessors with 448 KiB of L1 and registers'
  tflops: NVIDIA's A100 data sheet, without sparsity
