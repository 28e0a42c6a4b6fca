name: NVIDIA B200
kind: cuda
matches: B200 # the HGX board's, at 1,000 W; a GB200's is faster
gbs: 7672
memory_gb: 180
on_chip_mb: 238
tflops: {float32: 80, tf32: 1125, bf16: 2250, fp16: 2250, fp8_e4m3: 4500, int8: 4500, nvfp4: 9000}
source:
  gbs: the driver's bus of 7,680 bits at 3,996 MHz (pytorch/ao, pull request 4002); NVIDIA's data sheet rounds it to 7.7 TB/s
  memory_gb: NVIDIA's HGX B200 data sheet
  on_chip_mb: the driver's 126.5 MiB of L2 and 148 multiprocessors (pytorch/ao, pull request 4002), each with 256 KiB of L1, of registers and of tensor memory (NVIDIA's Blackwell tuning guide and PTX manual)
  tflops: NVIDIA's figures for the HGX B200, without sparsity, as glennklockwood.com/garden/processors/B200 and Vultr's hardware overview give them; tf32 is half of bf16
