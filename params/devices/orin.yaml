name: Jetson AGX Orin 64GB
kind: cuda
matches: AGX Orin # the driver calls every Orin module only Orin, so none is matched by that
gbs: 204.8
memory_gb: 64
on_chip_mb: 11
tflops: {float32: 5.3, tf32: 21.25, bf16: 42.5, fp16: 42.5, int8: 85}
source:
  gbs: NVIDIA's Jetson AGX Orin technical brief
  memory_gb: NVIDIA's Jetson AGX Orin technical brief
  on_chip_mb: 'NVIDIA''s Jetson AGX Orin technical brief: 4 MiB of L2, and 16 multiprocessors with 448 KiB of L1 and registers'
  tflops: NVIDIA's Jetson AGX Orin technical brief at MAXN, for the GPU without the DLAs; its 170 sparse INT8 TOPS are halved for dense and again for each wider format
