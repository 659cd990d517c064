"""From run folders to a page, a terminal summary and comparison tables.

`results.py` reads a run's results, and `rows.py` lays out their figures. `checks.py` judges them,
and `headline.py` and `sentences.py` put them into words. `terminal.py`, `page.py`, `gate.py` and
`compare/` are the four outputs. None of them needs anything but the run's folder.
`hardening.py` judges a hardening by its two tests.
"""
