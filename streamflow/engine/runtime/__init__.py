"""One running epoch: its tasks, the steps that they run, and the queues between them."""
