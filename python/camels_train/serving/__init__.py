"""Using a stored run of either kind: opening its stages, scoring them, and exporting one."""
