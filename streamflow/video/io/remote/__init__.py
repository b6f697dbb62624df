"""Videos on HTTP servers and in object storage, read by ranges with time-outs and bounded retries."""
