"""Times carls-ops beside its peers. `python -m benchmarks --help` lists the options."""
