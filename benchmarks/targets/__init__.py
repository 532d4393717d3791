"""Benchmark posteriors. Each `build_<name>` takes a seed, which selects the instance."""
