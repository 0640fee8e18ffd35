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
  experts: null
  active_experts: null
  expert_dim: null
  shared_experts: null
  revision: null
  pins: []
lora:
  rank: null
  alpha: null
  dropout: 0.0
  targets: []
  modules_to_save: []
moe:
  balance: auto
  weight: null
  rules: null
data:
  source: files
  path: /tmp/run/stored/labels.jsonl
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
  quoting: auto
  token_dtype: null
  eos_id: null
  max_record_mb: 32.0
  skip_bad_rows: false
  rules: null
  tokenizer: null
  chat: auto
  chat_template: null
  template_args: {}
  special_tokens: []
  packing: none
  overlong: split
  shuffle: true
  streaming: false
  stream_lanes: 16
  stream_block: 262144
  cache_dir: null
  pins: []
  eval_seed: null
  eval_sets: []
  repack: true
train:
  steps: 2
  seq_len: 16
  global_batch: 2
  micro_batch: null
  stop_at: null
  clip: 1.0
  compile: auto
  init_from: null
  freeze: []
  max_skipped: 10
  epochs: 0.25
  tokens: null
  skip_steps: []
  skip_norm_ratio: null
  batch_ramp: []
  new_phase: false
objective:
  name: lm
  z_loss: 0.0
  target: null
  args: {}
  beta: 0.1
  loss: sigmoid
  gamma: 0.5
optim:
  name: adamw
  lr: 0.003
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.1
  momentum: 0.95
  groups: []
  target: null
  args: {}
schedule:
  name: cosine
  warmup: 1
  final_ratio: 0.1
  decay_fraction: 0.2
  rewarmup: 0
  decay_steps: null
mesh:
  replicate: 1
  shard: auto
  cp: 1
  tp: 1
  pp: 1
  ep: 1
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
  keep_best: 0
run:
  dir: labels_finished
  nproc: null
  device: auto
  time_limit: null
  timeout: 600.0
  trust_code: false
  rewind: 0
  from_env: []
log:
  every: 1
  sample: 0
logger:
  name: none
  project: meshlaunch
  entity: null
  group: null
  run_name: null
  tags: []
eval:
  every: 0
  patience: null
  tasks: []
  limit: null
  fewshot: null
  chat: false
  max_length: null
  batch: 16
profile:
  start: null
  steps: 3
  memory: false
callbacks: []
vars: {}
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
