"""Watching pipelines: Prometheus metrics, a live table and a trace. Only a scrape loads `prometheus_client`."""
