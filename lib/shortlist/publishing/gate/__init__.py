"""Decides whether a staged run is published. The entry point is `quality_gate.QualityGate`.

guards        The built-in gates, each of which returns a `GateResult`.
agreement     The statistic that detects mismatched vectors or ids.
requirements  The user's `require` conditions.
state         The stored sample of lists, and the reference agreement, for the next run.
"""
