"""The named benchmarks, one TOML file each."""
