# @package _global_
objective:
  name: dpo
data:
  packing: fit  # a row holds whole pairs
