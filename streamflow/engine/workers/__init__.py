"""Where the work of a stage runs: in threads, in processes or on Ray."""
