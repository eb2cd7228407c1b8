"""Q/DQ placement: units, findings, comparison and tuning."""
