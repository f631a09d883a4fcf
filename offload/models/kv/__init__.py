"""The KV cache: layers that grow in place, and pages for what memory cannot hold."""
