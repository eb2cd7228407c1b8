"""Judges outputs as their users do: by classes, masks, detections or tokens."""
