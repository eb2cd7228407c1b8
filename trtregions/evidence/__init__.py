"""Gets a model's kernels from a build, a prediction or a recording, also where a build fails."""
