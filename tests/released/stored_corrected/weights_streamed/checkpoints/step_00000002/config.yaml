seed: 0
resume: auto
model:
  kind: llama
  path: null
  pretrained: true
  overrides: {}
  trust_remote_code: false
  target: null
  args: {}
  vocab_size: null
  dim: 8
  layers: 1
  heads: 2
  kv_heads: 1
  head_dim: null
  ffn_dim: 16
  norm_eps: null
  rope_theta: null
  rope_scaling: null
  tie_embeddings: true
  qkv_bias: null
  qk_norm: null
  init_std: null
lora:
  rank: null
  alpha: null
  dropout: 0.0
  targets: []
data:
  source: files
  path: /tmp/run/stored/weights.jsonl
  mix: []
  subset: null
  split: train
  eval_split: null
  revision: null
  eval_path: null
  eval_fraction: 0.0
  eval_max_tokens: 1000000
  field: null
  prompt_field: null
  completion_field: null
  text_unit: file
  encoding: utf-8
  max_record_mb: 32.0
  skip_bad_rows: false
  tokenizer: null
  chat: auto
  packing: concat
  overlong: split
  shuffle: true
  streaming: true
  stream_lanes: 1
  stream_block: 64
  cache_dir: null
train:
  steps: 4
  seq_len: 16
  global_batch: 2
  micro_batch: null
  stop_at: 2
  clip: 1.0
  compile: false
  init_from: null
  max_skipped: 10
optim:
  name: adamw
  lr: 0.003
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.1
  momentum: 0.95
schedule:
  name: cosine
  warmup: 1
  final_ratio: 0.1
  decay_fraction: 0.2
mesh:
  replicate: 1
  shard: auto
  cp: 1
  tp: 1
  pp: 1
  cp_method: ring
  pp_schedule: 1f1b
  planned: false
fsdp:
  wrap: block
  wrap_min_params: 10000000
  shard_dim: first
  reshard_after_forward: auto
  accumulate: auto
  forward_prefetch: 1
  backward_prefetch: 1
precision:
  param_dtype: auto
  reduce_dtype: fp32
  fp8: false
offload:
  parameters: false
  activations: false
recompute:
  mode: none
checkpointing:
  mode: async
  every: 500
  keep: 3
  milestone: 0
run:
  dir: weights_streamed
  nproc: null
  device: auto
  time_limit: null
  timeout: 600.0
  trust_code: false
log:
  every: 1
  sample: 0
logger:
  name: none
  project: meshlaunch
  entity: null
  group: null
eval:
  every: 0
profile:
  start: null
  steps: 3
  memory: false
sweep:
  objective: eval_loss
  parallel: null
  max_jobs: 256
plan:
  world: null
  device: null
  memory_gib: null
  per_node: null
  host_memory_gib: 1024.0
  reserve: 0.1
  top: 10
  json: null
  dry_run: false
verify:
  steps: 3
  layers: null
