"""The results as sentences, tables, plots and a page."""
