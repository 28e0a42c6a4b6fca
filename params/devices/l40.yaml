name: NVIDIA L40
kind: cuda
matches: L40 # not the L40S, whose matrix units are twice as fast
gbs: 864
memory_gb: 48
tflops: {float32: 90.5, tf32: 90.5, bf16: 181.05, fp16: 181.05, fp8_e4m3: 362, int8: 362}
source: NVIDIA's L40 data sheet, without sparsity
