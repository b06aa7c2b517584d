"""The cluster's files: `filesystems` resolves paths, `reading` reads tables, and `tasks` runs on workers."""
