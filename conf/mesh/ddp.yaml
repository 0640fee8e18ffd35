# Every rank holds the whole model.
replicate: auto
shard: 1
cp: 1
tp: 1
pp: 1
ep: 1
planned: false
