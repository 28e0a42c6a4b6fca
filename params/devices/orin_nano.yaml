name: Jetson Orin Nano 8GB Super
kind: cuda
matches: Orin Nano
gbs: 102
memory_gb: 8
on_chip_mb: 6
tflops: {float32: 2.09, tf32: 8.36, bf16: 16.7, fp16: 16.7, int8: 33.4}
source:
  gbs: NVIDIA's Jetson Orin Nano Super specifications; without Super mode it has 68 GB/s
  memory_gb: NVIDIA's Jetson Orin Nano Super specifications
  on_chip_mb: deviceQuery's 2 MiB of L2 and 8 multiprocessors, each with the AGX Orin's 448 KiB of L1 and registers
  tflops: NVIDIA's 67 sparse INT8 TOPS at MAXN SUPER (1,024 cores at 1.02 GHz), halved for dense and again for each wider format; without Super mode it has 40 TOPS
