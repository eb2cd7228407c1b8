"""Works out what a graph's Q/DQ means on a target. No engine is needed."""
