name: NVIDIA H200 SXM
kind: cuda
matches: H200
gbs: 4800
memory_gb: 141
tflops: {float32: 67, tf32: 494.5, bf16: 989.5, fp16: 989.5, fp8_e4m3: 1979, int8: 1979}
source: NVIDIA's H200 data sheet, without sparsity
