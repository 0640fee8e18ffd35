# HSDP, with each sequence split over two ranks: (2, 2, 2) on eight.
replicate: auto
shard: auto
cp: auto
tp: 1
pp: 1
ep: 1
planned: false
