"""Errors, dtypes, layouts, counters and expression graphs. Nothing here touches a device."""
