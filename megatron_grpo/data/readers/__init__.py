"""From files, hub data sets and Python objects to rows. `sources.py` picks the reader."""
