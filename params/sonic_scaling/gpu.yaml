# The GPU engines alone, out to the batches of a large rollout. Add ort_cpu to get the crossover.
device: cuda
engines: [ort_cuda, ort_cuda_bound, torch]
batch: [64, 256, 1024, 4096, 16384]
repeats: 100
