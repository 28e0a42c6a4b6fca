description: found for Sequential
others: float32
overrides:
  0.weight: int8
  2.weight: int8
input_limits:
  0.weight: 3.7458739280700684
  2.weight: 1.784414291381836
tolerance: 0.1
