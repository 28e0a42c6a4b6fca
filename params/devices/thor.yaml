name: Jetson AGX Thor
kind: cuda
matches: Thor
gbs: 273
memory_gb: 128
on_chip_mb: 42
tflops: {float32: 8.06, tf32: 129.4, bf16: 258.75, fp16: 258.75, fp8_e4m3: 517.5, int8: 517.5, nvfp4: 1035}
source:
  gbs: NVIDIA's Jetson T5000 specifications
  memory_gb: NVIDIA's Jetson T5000 specifications
  on_chip_mb: deviceQuery's 32 MiB of L2 and 20 multiprocessors (NVIDIA/cutlass, issue 2784), each with compute capability 11.0's 512 KiB of L1 and registers; tensor memory is left out
  tflops: NVIDIA's 2,070 sparse FP4 TFLOPS for the T5000 at MAXN, halved for dense and again for each wider format; float32 is 2,560 cores at 1.575 GHz
