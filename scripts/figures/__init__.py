"""The one source of the figures in the README and the manual.

`jobs.py` lists what is run, `work.py` runs it, and `rows.py` stores what it measured.
`tables.py` and `pages.py` turn those rows into the pages' tables.
"""
