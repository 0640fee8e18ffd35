# The groups with no option chosen: what a command line lays over a stored config or a recipe.
defaults:
  - model: null
  - data: null
  - objective: null
  - optim: null
  - schedule: null
  - mesh: null
  - precision: null
  - offload: null
  - recompute: null
  - checkpointing: null
  - logger: null
  - recipe: null
