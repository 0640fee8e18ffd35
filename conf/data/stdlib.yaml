# The language reference that ships with Python: nothing to download.
source: stdlib
eval_fraction: 0.05
