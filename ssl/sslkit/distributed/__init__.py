"""The process context, launching, data parallelism and the watchdog."""
