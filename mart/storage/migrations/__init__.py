"""Everything that mart knows about the files of earlier releases.

A stored file is migrated as it is read, and is not rewritten for that. The modules work on plain
data, so the rest of the code knows today's format alone.

    configs       a run's config
    checkpoints   the state of an unfinished training
    recipes       what a checkpoint says of its training
    results       `results.json` and the kept examples
    entries       single lines of a journal
    journals      which journals are still right for a test; `commands` compares their settings
    fitted_state  the state of a fitted attack

`tests/released/` has a small run of each release.
"""
