"""Starting Spark: `session.open_session` is the entry point; `settings` and `daemon` serve a direct run."""
