# The language reference that ships with Python: nothing to download.
source: stdlib
