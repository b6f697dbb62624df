"""From folders, globs and manifests to a list of labelled videos."""
