"""Checks what a real engine computed against the model, and finds the kernel that differs."""
