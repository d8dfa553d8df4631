"""Key-value stores that processes share, and how ranks find each other through one."""
