"""The processes that share one job. Most jobs have a team of one."""
