description: found for Sequential
others: float32
overrides:
  0.weight: int8
  2.weight: int8_weights
input_limits:
  0.weight: [-29.966991424560547, 18.770166397094727]
input_divisors:
  0.weight:
    8: [5]
int8_products: true
tolerance: 0.4
