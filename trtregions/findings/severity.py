"""Lists the severities of findings, the worst first. Every command loads this."""

SEVERITIES = ("error", "warning", "note")
