name: NVIDIA H100 SXM
kind: cuda
matches: H100 80GB HBM3 # the PCIe and NVL cards have lower peaks
gbs: 3350
memory_gb: 80
tflops: {float32: 67, tf32: 494.5, bf16: 989.5, fp16: 989.5, fp8_e4m3: 1979, int8: 1979}
source: NVIDIA's H100 data sheet, without sparsity
