"""UDF declaration, planning, tasks, commits and the Ray connection."""
