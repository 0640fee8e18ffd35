# FSDP, with an MoE's experts spread over the ranks of a node.
replicate: 1
shard: auto
cp: 1
tp: 1
pp: 1
ep: auto
planned: false
