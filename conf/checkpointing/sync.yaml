mode: sync
