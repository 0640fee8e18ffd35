# A new run. An option states only its choice; every other key has its default in launcher/config/.
defaults:
  - model: tiny
  - data: stdlib
  - objective: lm
  - optim: adamw
  - schedule: cosine
  - mesh: fsdp
  - precision: auto
  - offload: none
  - recompute: none
  - checkpointing: async
  - logger: none
  - recipe: null
