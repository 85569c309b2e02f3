"""The process group: the workers that share one job. Most jobs have one."""
