# FSDP, with each sequence split over two ranks.
replicate: 1
shard: auto
cp: auto
tp: 1
pp: 1
ep: 1
planned: false
