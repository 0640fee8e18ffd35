# The quickest mesh that fits the devices present with some headroom, by the estimates of `plan`. A degree that you set is kept.
replicate: auto
shard: auto
cp: auto
tp: auto
pp: auto
ep: auto
planned: true
