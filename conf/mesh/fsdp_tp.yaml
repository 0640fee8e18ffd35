# FSDP, with each layer's matrices split over two ranks.
replicate: 1
shard: auto
cp: 1
tp: auto
pp: 1
ep: 1
planned: false
