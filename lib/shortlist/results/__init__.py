"""Describes a run's results. The entry point is `planned_run.PlannedRun`, whose counters become a summary.

summary       The summary's fields, with `recall` by group and `warnings`.
list_profile  Item counts and a sample of the lists, computed by the executor code in `tasks`.
statistics    Coverage, and the change between two profiles.
report_data   The example lists, histories and titles that the report shows.
"""
