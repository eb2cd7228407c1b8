"""Words numbers and lists for messages and reports."""
