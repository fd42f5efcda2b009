"""cltoolkit beside its peers. Run setup.sh, then `.venv-peers/bin/python -m benchmarks.peers`."""
