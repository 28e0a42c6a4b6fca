name: Wormhole n150
kind: tt
matches: n150
gbs: 288
memory_gb: 12
grid: [8, 8] # usable cores; the matmul rates follow from these, the clock and the math fidelity
ghz: 1.0
source:
  gbs: Tenstorrent's product page for the n150
  memory_gb: Tenstorrent's product page for the n150
  grid: ttnn's compute_with_storage_grid_size on its mock of the n150
  ghz: Tenstorrent's product page for the n150
