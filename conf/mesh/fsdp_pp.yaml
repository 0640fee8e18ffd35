# FSDP inside each of two pipeline stages.
replicate: 1
shard: auto
cp: 1
tp: 1
pp: auto
ep: 1
planned: false
