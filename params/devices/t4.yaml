name: NVIDIA T4
kind: cuda
matches: T4
gbs: 320
memory_gb: 16
tflops: {float32: 8.1, fp16: 65, int8: 130}
source: NVIDIA's T4 product page and Turing architecture white paper; it has no bf16 units
