# An Optuna search over the learning rate, weight decay and warm-up. Needs the `optuna` extra.
# A trial runs on two cores.
#   python -m launcher -m recipe=search_lr run.dir=sweeps/search
defaults:
  - override /hydra/sweeper: optuna

train:
  steps: 150
  seq_len: 128

hydra:
  sweeper:
    n_trials: 16
    n_jobs: 2  # trials proposed at a time; they run side by side where there are devices
    sampler:
      n_startup_trials: 6  # drawn at random, before the search follows what it has seen
    params:
      optim.lr: tag(log, interval(1e-4, 3e-2))
      optim.weight_decay: interval(0.0, 0.3)
      schedule.warmup: choice(5, 20, 60)
