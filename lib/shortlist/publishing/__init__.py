"""Replaces an output atomically, and only with lists that pass the quality gate.

The entry points are `claim_destination`, before any work, and `publish`, which runs the search.

publish      The procedure: stage the rows, verify them, evaluate the gate, commit.
destination  The `Destination` protocol, and the checks that all destinations share.
directory    The destination at a path, which writes rows through an engine.
output       That destination's files: ownership, locking, commit and recovery.
record       The format of the `_shortlist` record that is published with the rows.
changes      The changes output, which is committed before the lists. `list_diff` finds the changed ones.
state        The state of an incremental run, which is part of the record.
catalog/     Destinations that are addressed as `table:db.name`.
gate/        The quality gate.
"""
