# Shard inside a node and replicate across nodes.
replicate: auto
shard: auto
cp: 1
tp: 1
pp: 1
ep: 1
planned: false
