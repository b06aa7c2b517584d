"""Engine-independent support for the SQL conditions of `Table.where`.

`syntax` finds the terms that prune partitions, and the role of each text column. `operands` converts those
columns to the type of their role before an engine evaluates the condition.
"""
