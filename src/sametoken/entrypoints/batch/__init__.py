"""Batch jobs: a file of requests in, a file of records out, the same bytes however often it is interrupted."""
