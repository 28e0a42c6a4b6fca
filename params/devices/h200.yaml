name: NVIDIA H200 SXM
kind: cuda
matches: H200
gbs: 4800
memory_gb: 141
on_chip_mb: 126
tflops: {float32: 67, tf32: 494.5, bf16: 989.5, fp16: 989.5, fp8_e4m3: 1979, int8: 1979}
source:
  gbs: NVIDIA's H200 data sheet
  memory_gb: NVIDIA's H200 data sheet
  on_chip_mb: the 60 MiB of L2 and 132 multiprocessors that torch.cuda.get_device_properties reports, each with the H100's 512 KiB of L1 and registers
  tflops: NVIDIA's H200 data sheet, without sparsity
