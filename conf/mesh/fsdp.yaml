# Parameters, gradients and optimizer state are sharded over all ranks.
replicate: 1
shard: auto
cp: 1
tp: 1
pp: 1
ep: 1
planned: false
