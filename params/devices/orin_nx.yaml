name: Jetson Orin NX 16GB Super
kind: cuda
matches: Orin NX
gbs: 102.4
memory_gb: 16
on_chip_mb: 6
tflops: {float32: 2.4, tf32: 9.6, bf16: 19.2, fp16: 19.2, int8: 38.4}
source:
  gbs: NVIDIA's Jetson Orin NX specifications
  memory_gb: NVIDIA's Jetson Orin NX specifications
  on_chip_mb: deviceQuery's 2 MiB of L2 and 8 multiprocessors, each with the AGX Orin's 448 KiB of L1 and registers
  tflops: 1,024 cores at the 1,173 MHz of JetPack 6.2's MAXN SUPER, each as fast for its clock as the Orin Nano's; dense, and without the DLAs
