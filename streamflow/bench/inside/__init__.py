"""What runs in a loader's own process, and in the process that forks it.

That may be another Python, with no streamflow or another release of it, so this package is loaded there under another
name. It imports itself relatively, and needs only NumPy and psutil.
"""
