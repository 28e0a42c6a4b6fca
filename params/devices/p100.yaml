name: Blackhole p100
kind: tt
matches: p100
gbs: 448
memory_gb: 28
grid: [11, 10] # usable cores; the matmul rates follow from these, the clock and the math fidelity
ghz: 1.35
source:
  gbs: Tenstorrent's product page for the p100
  memory_gb: Tenstorrent's product page for the p100
  grid: ttnn's compute_with_storage_grid_size on its mock of the p100
  ghz: Tenstorrent's product page for the p100
