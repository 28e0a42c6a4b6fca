name: Blackhole p150
kind: tt
matches: p150
gbs: 512
memory_gb: 32
grid: [11, 10] # usable cores; the matmul rates follow from these, the clock and the math fidelity
ghz: 1.35
source:
  gbs: Tenstorrent's product page for the p150
  memory_gb: Tenstorrent's product page for the p150
  grid: ttnn's compute_with_storage_grid_size on its mock of the p150
  ghz: Tenstorrent's product page for the p150
