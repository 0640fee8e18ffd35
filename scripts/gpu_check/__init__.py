"""Check meshlaunch on this machine's GPUs, in stages that each write a report. See docs/cluster.md."""
