"""Incremental runs: only the lists that a change can affect are searched again.

The entry point is `join.IncrementalJoin`, which replaces the broadcast join. It makes two passes. The first
writes the *state*: each user's fingerprint and list. The second converts the state to the output's rows.
`publishing.state` then publishes both in one commit.

join          Driver: runs both passes, after planning either reuse or a full run.
reuse         Driver: compares the items, estimates the cost of reuse, and measures its recall.
state         The stored format, and its validation.
lookup        Attaches the stored lists to the users, in bounded memory.
fingerprints  The hashes by which a changed user or item is detected.
tasks         Executor code: both passes, and the merge of a stored list with the changed items.
"""
