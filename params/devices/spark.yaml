name: DGX Spark
kind: cuda
matches: GB10
gbs: 273
memory_gb: 128
on_chip_mb: 42
tflops: {float32: 31, tf32: 62.5, bf16: 125, fp16: 125, fp8_e4m3: 250, int8: 250, nvfp4: 500}
source:
  gbs: NVIDIA's DGX Spark specifications
  memory_gb: NVIDIA's DGX Spark specifications
  on_chip_mb: deviceQuery's 24 MiB of L2 and 48 multiprocessors, each with the RTX 5090's 384 KiB of L1 and registers
  tflops: NVIDIA's 1,000 sparse FP4 TFLOPS for the GB10, halved for dense and again for each wider format; float32 is 6,144 cores at about 2.5 GHz
